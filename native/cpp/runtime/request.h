// The state of a thread while it is in native code, to build a kernel or to run a plan.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/fork.h"
#include "runtime/openmp.h"
#include "runtime/subnormals.h"
#include "runtime/thread_pool.h"

namespace opweld {

// Concurrent requests divide the cores in proportion to their sessions' thread counts. A request that starts inside
// another one, or inside a parallel loop, has one thread.
class Request {
 public:
  // `stop_flag`, if not null, is a byte that another thread sets to terminate the request.
  explicit Request(int session_thread_count, const volatile char* stop_flag = nullptr);
  ~Request();

  // Null outside a request.
  static Request* get_current();

  // Called between steps, where no lock is held: throws if the request is terminated, lets a pending fork proceed,
  // and updates thread_count().
  static void run_checkpoint();

  // Whether no other request is running.
  bool is_alone() const;

  int session_thread_count() const { return session_thread_count_; }
  // The threads that the current step may use.
  int thread_count() const { return thread_count_; }
  void update_thread_count();

  const volatile char* stop_flag() const { return stop_flag_; }
  void set_stop_flag(const volatile char* stop_flag) { stop_flag_ = stop_flag; }

  // The work of all its loops so far, in the unit of the partitioner.
  int64_t total_work() const { return total_work_; }
  void add_work(int64_t work);
  // A lower bound of its total work, so that the first steps of a long request use workers too.
  void raise_expected_work(int64_t work) { expected_work_ = std::max(expected_work_, work); }
  // Whether the request, with `work` more, is long enough to gain from waking workers.
  bool should_use_workers(int64_t work);

  void set_next_weights(const WeightPrefetcher* weights) { next_weights_ = weights; }
  // Calls body(thread_index) once for each index below `thread_count`, and waits. `body` must not throw.
  void run_parallel(int thread_count, Callback<int> body);

  // While one exists, the request's cores are free for other requests, and the process may fork.
  class Suspension {
   public:
    Suspension();
    ~Suspension();

   private:
    ForkUnlock fork_unlock_;
  };

 private:
  friend class OneDnnThreads;

  ForkLock fork_lock_;
  OpenMpThreadCount openmp_thread_count_{1};
  SubnormalMode subnormal_mode_{false};  // so that results do not depend on the caller's mode
  Request* outer_;
  const volatile char* stop_flag_;
  int session_thread_count_, thread_count_ = 1;
  int demand_;  // its term of the sum of all running requests' thread counts; 0 if it is nested
  int64_t total_work_ = 0, expected_work_ = 0;
  bool has_parallel_work_ = false;
  const WeightPrefetcher* next_weights_ = nullptr;
  WorkerLease lease_;
};

// While one exists, oneDNN has size() threads: the session's, or one if the work is small or other requests have the
// cores. Elsewhere in a request, oneDNN runs on the calling thread.
class OneDnnThreads {
 public:
  explicit OneDnnThreads(int64_t work);
  ~OneDnnThreads();

  int size() const { return size_; }

 private:
  static int acquire_threads(int64_t work);

  int size_;
  OpenMpThreadCount openmp_thread_count_{size_};
};

}  // namespace opweld
