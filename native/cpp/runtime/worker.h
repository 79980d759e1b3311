// One thread of the pool. Only the thread that has leased it calls its methods.
#pragma once

#include <sched.h>

#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "runtime/callback.h"
#include "runtime/weight_prefetcher.h"

namespace opweld {

class alignas(64) Worker {
 public:
  struct Job {
    const Callback<int>* body;
    int thread_index, thread_count;
    const WeightPrefetcher* next_weights;
  };

  // Throws std::system_error if the system refuses the thread.
  Worker() : thread_([this] { run_jobs(); }) {}

  void assign_job(const Job& job, int caller_cpu);
  // Takes the job back, unless the worker has started it.
  bool try_revoke_job();
  void wait_until_idle();

  // Returns once the worker no longer reads the `next_weights` of its last job.
  void cancel_prefetch();
  // Makes the worker sleep without waiting for its spin timeout.
  void park() { should_spin_.store(false, std::memory_order_relaxed); }
  void set_affinity(const std::vector<int>& cpus);

 private:
  enum State : uint32_t { kIdle, kAssigned, kRunning };
  enum class Prefetch : uint8_t { none, running, cancelled };

  void run_jobs();
  void set_state(State state);
  // May return early.
  void sleep_while(State state);

  std::atomic<uint32_t> state_ = kIdle;  // also the futex
  std::atomic<int> sleeper_count_ = 0;
  std::atomic<int> caller_cpu_ = -1;
  std::atomic<bool> should_spin_ = false;
  std::atomic<Prefetch> prefetch_ = Prefetch::none;
  Job job_{};
  std::thread thread_;
};

}  // namespace opweld
