// Lets a second thread prepare chunks of time steps ahead of the recurrence. Whichever thread is first prepares a
// chunk.
#pragma once

#include <mutex>
#include <vector>

#include "runtime/parallel.h"
#include "runtime/range.h"

namespace opweld {

class Lookahead {
 public:
  static constexpr int64_t kChunkSteps = 24;  // the last chunk also includes the remainder

  Lookahead(int64_t step_count, bool reverses, Callback<Range> prepare)
      : step_count_(step_count), reverses_(reverses), prepare_(prepare), chunks_(step_count / kChunkSteps) {}

  // Skips chunk 0, which the recurrence needs immediately.
  void prepare_all_chunks() {
    for (size_t index = 1; index < chunks_.size(); ++index) prepare_chunk(index);
  }

  // `step_index` counts in processing order.
  void wait_for_step(int64_t step_index) {
    if (step_index % kChunkSteps == 0 && step_index + kChunkSteps <= step_count_)
      prepare_chunk(step_index / kChunkSteps);
  }

 private:
  struct Chunk {
    std::mutex mutex;
    bool is_prepared = false;
  };

  void prepare_chunk(size_t index) {
    Chunk& chunk = chunks_[index];
    const std::lock_guard lock(chunk.mutex);
    if (chunk.is_prepared) return;
    const int64_t first = index * kChunkSteps, last = index + 1 < chunks_.size() ? first + kChunkSteps : step_count_;
    prepare_(reverses_ ? Range{step_count_ - last, step_count_ - first} : Range{first, last});
    chunk.is_prepared = true;
  }

  int64_t step_count_;
  bool reverses_;
  Callback<Range> prepare_;
  std::vector<Chunk> chunks_;
};

}  // namespace opweld
