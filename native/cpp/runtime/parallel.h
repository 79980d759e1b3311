// Parallel loops. The partitioner chooses their thread count from `work`, and exceptions reach the caller.
#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

#include "runtime/callback.h"
#include "runtime/partitioner.h"

namespace opweld {

class TaskTimer;

// One thread's view of a loop's tasks. It takes those of its own partition in order, and then steals from the others,
// so tasks may differ in cost and cores in speed.
class TaskQueue {
 public:
  struct alignas(64) Partition {
    std::atomic<int64_t> next_task;
    int64_t end_task;
  };

  TaskQueue(Partition* partitions, int thread_count, int thread_index, TaskTimer* timer = nullptr)
      : partitions_(partitions), thread_count_(thread_count), thread_index_(thread_index), timer_(timer) {}
  int thread_index() const { return thread_index_; }
  bool pop_task(int64_t& task);

 private:
  Partition* partitions_;
  int thread_count_, thread_index_, finished_partition_count_ = 0;
  TaskTimer* timer_;  // only in a simulation
};

// Calls body(begin, end) on disjoint ranges that cover [0, count).
void parallel_for(int64_t count, int64_t work, Callback<int64_t, int64_t> body);

// Calls body(task, thread_index) for each task, with thread_index < choose_thread_count(work).
void parallel_tasks(int64_t task_count, int64_t work, Callback<int64_t, int> body);

// Calls body(queue) once per thread, for loops that retain state between tasks.
void parallel_queues(int64_t task_count, int64_t work, Callback<TaskQueue&> body);

bool is_in_parallel_loop();

}  // namespace opweld
