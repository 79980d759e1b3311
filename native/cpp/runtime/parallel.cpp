#include "runtime/parallel.h"

#include <algorithm>
#include <exception>
#include <vector>

#include "runtime/range.h"
#include "runtime/request.h"
#include "runtime/simulation.h"

namespace opweld {
namespace {

// parallel_for gives each thread several chunks, so that a fast core can steal from a slow one.
constexpr int64_t kMaxChunksPerThread = 8, kMinChunkWork = 1 << 16;

thread_local bool is_in_loop = false;

// Records the work with the request, and returns the thread count of a loop.
int start_loop(int64_t task_count, int64_t work) {
  Request* const request = Request::get_current();
  if (!request) return 1;
  request->add_work(work);
  const int thread_count = std::min<int64_t>(choose_thread_count(work), task_count);
  return thread_count > 1 && request->should_use_workers(0) ? thread_count : 1;
}

void run_queues(int64_t task_count, int thread_count, Callback<TaskQueue&> body) {
  if (thread_count == 1) {
    TaskQueue::Partition partition{0, task_count};
    TaskQueue queue(&partition, 1, 0);
    return body(queue);
  }
  std::vector<TaskQueue::Partition> partitions(thread_count);
  for (int index = 0; index < thread_count; ++index) {
    const Range tasks = Range{0, task_count}.part(index, thread_count);
    partitions[index].next_task.store(tasks.first, std::memory_order_relaxed);
    partitions[index].end_task = tasks.last;
  }
  std::exception_ptr first_error;
  std::atomic<bool> has_failed = false;
  const bool is_flushing = is_flushing_subnormals();
  const auto run_thread = [&](int thread_index, TaskTimer* timer) {
    const SubnormalMode mode(is_flushing);
    is_in_loop = true;
    try {
      TaskQueue queue(partitions.data(), thread_count, thread_index, timer);
      body(queue);
    } catch (...) {
      if (!has_failed.exchange(true)) first_error = std::current_exception();
    }
    is_in_loop = false;
  };
  if (Simulation* const simulation = Simulation::get_current())
    simulation->simulate_loop(thread_count, run_thread);
  else
    Request::get_current()->run_parallel(thread_count, [&](int thread_index) { run_thread(thread_index, nullptr); });
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace

bool TaskQueue::pop_task(int64_t& task) {
  if (timer_) timer_->record_task_boundary();
  // A simulation runs the partitions in turn, and replays the stealing afterwards.
  for (; finished_partition_count_ < (timer_ ? 1 : thread_count_); ++finished_partition_count_) {
    Partition& partition = partitions_[(thread_index_ + finished_partition_count_) % thread_count_];
    // The load leaves the cache line shared while all threads scan the finished partitions.
    if (partition.next_task.load(std::memory_order_relaxed) >= partition.end_task) continue;
    task = partition.next_task.fetch_add(1, std::memory_order_relaxed);
    if (task < partition.end_task) return true;
  }
  return false;
}

void parallel_for(int64_t count, int64_t work, Callback<int64_t, int64_t> body) {
  if (count <= 0) return;
  const int thread_count = start_loop(count, work);
  if (thread_count == 1) return body(0, count);
  const int64_t chunks_per_thread = std::clamp<int64_t>(work / thread_count / kMinChunkWork, 1, kMaxChunksPerThread);
  const int64_t chunk_count = std::min(count, thread_count * chunks_per_thread);
  run_queues(chunk_count, thread_count, [&](TaskQueue& queue) {
    for (int64_t chunk; queue.pop_task(chunk);) {
      const Range range = Range{0, count}.part(chunk, chunk_count);
      body(range.first, range.last);
    }
  });
}

void parallel_tasks(int64_t task_count, int64_t work, Callback<int64_t, int> body) {
  parallel_queues(task_count, work, [&](TaskQueue& queue) {
    for (int64_t task; queue.pop_task(task);) body(task, queue.thread_index());
  });
}

void parallel_queues(int64_t task_count, int64_t work, Callback<TaskQueue&> body) {
  run_queues(task_count, start_loop(task_count, work), body);
}

bool is_in_parallel_loop() { return is_in_loop; }

}  // namespace opweld
