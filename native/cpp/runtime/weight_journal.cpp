#include "runtime/weight_journal.h"

#include <utility>

namespace opweld {
namespace {

constexpr uintptr_t kAlignment = 64;  // as `allocate` provides

thread_local WeightJournal* active_journal = nullptr;

// A nested call of fill_or_restore does not happen on a hit, so it must not be recorded.
class JournalSuspension {
 public:
  JournalSuspension() : journal_(std::exchange(active_journal, nullptr)) {}
  ~JournalSuspension() { active_journal = journal_; }

 private:
  WeightJournal* journal_;
};

}  // namespace

WeightJournal::WeightJournal() : outer_(std::exchange(active_journal, this)), is_restoring_(false) {}

WeightJournal::WeightJournal(std::vector<Tensor> tensors)
    : outer_(std::exchange(active_journal, this)), is_restoring_(true), tensors_(std::move(tensors)) {}

WeightJournal::~WeightJournal() { active_journal = outer_; }

void WeightJournal::check_all_restored() const {
  check(restored_count_ == tensors_.size(), "expected ", restored_count_, " packed tensors; got ", tensors_.size());
}

void fill_or_restore(Tensor& tensor, Callback<> fill) {
  WeightJournal* const journal = tensor.size() ? active_journal : nullptr;
  if (!journal || !journal->is_restoring_) {
    const JournalSuspension suspension;
    fill();
    if (journal) journal->tensors_.push_back(tensor);
    return;
  }
  check(journal->restored_count_ < journal->tensors_.size(), "expected more than ", journal->tensors_.size(),
        " packed tensors");
  const Tensor& stored = journal->tensors_[journal->restored_count_++];
  check(stored.dtype == tensor.dtype && stored.dims == tensor.dims && stored.is_dense() &&
            reinterpret_cast<uintptr_t>(stored.bytes) % kAlignment == 0,
        "expected a dense, aligned packed tensor of ", tensor.dtype, tensor.dims, "; got ", stored.dtype, stored.dims);
  tensor = stored;
}

}  // namespace opweld
