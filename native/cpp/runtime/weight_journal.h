// Lets the cache of compiled sessions store the weights that a kernel's constructor packs, and map them later.
#pragma once

#include <vector>

#include "runtime/callback.h"
#include "runtime/tensor.h"

namespace opweld {

// While an instance exists, it records or restores the calling thread's calls of fill_or_restore, in order.
class WeightJournal {
 public:
  WeightJournal();
  // Restores `tensors`, which an equal constructor call has recorded.
  explicit WeightJournal(std::vector<Tensor> tensors);
  WeightJournal(const WeightJournal&) = delete;
  WeightJournal& operator=(const WeightJournal&) = delete;
  ~WeightJournal();

  const std::vector<Tensor>& tensors() const { return tensors_; }
  void check_all_restored() const;

 private:
  friend void fill_or_restore(Tensor& tensor, Callback<> fill);

  WeightJournal* outer_;
  bool is_restoring_;
  std::vector<Tensor> tensors_;
  size_t restored_count_ = 0;
};

// Calls `fill`, which writes the dense `tensor`. On a cache hit it instead points `tensor` at read-only memory with the
// same contents. So `fill` must have no other effect, and must store no address in `tensor`.
void fill_or_restore(Tensor& tensor, Callback<> fill);

}  // namespace opweld
