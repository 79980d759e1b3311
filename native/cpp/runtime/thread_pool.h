// The process-wide pool of worker threads. A request leases workers exclusively, so dispatching a loop takes no lock.
#pragma once

#include <vector>

#include "runtime/callback.h"
#include "runtime/weight_prefetcher.h"

namespace opweld {

struct NumaNode {
  std::vector<int> cpus;
  int core_count;
};

struct ThreadPoolConfig {
  int core_count = 1;           // physical cores within the affinity mask and the CPU quota
  std::vector<NumaNode> nodes;  // empty on a machine with one node
  bool allows_spinning = true;
};

void configure_thread_pool(ThreadPoolConfig config);
int get_core_count();

class Worker;

class WorkerLease {
 public:
  // A session with `session_thread_count` threads stays on the caller's NUMA node if that has enough cores.
  explicit WorkerLease(int session_thread_count) : session_thread_count_(session_thread_count) {}
  ~WorkerLease() { shrink_to(0, true); }
  WorkerLease(const WorkerLease&) = delete;

  int size() const { return workers_.size(); }

  // The lease stays smaller if other requests hold the workers, or the system refuses new threads.
  void grow_to(int worker_count);
  // With `keeps_spinning`, the released workers remain ready for the next request until their spin timeout.
  void shrink_to(int worker_count, bool keeps_spinning);
  // Makes the workers sleep, because other threads are about to use their cores.
  void park_workers();

  // Calls body(thread_index) once for each index below `thread_count`, and waits. `body` must not throw.
  // The caller runs every index that no worker has started, so it never waits for a worker that has no core.
  // Afterwards the workers prefetch `next_weights`, if not null, which must outlive the lease.
  void run_parallel(int thread_count, Callback<int> body, const WeightPrefetcher* next_weights);

 private:
  int session_thread_count_;
  std::vector<Worker*> workers_;
};

// Tests by creating that many threads and joining them.
bool can_create_threads(int thread_count);

// Whether idle workers spin before they sleep.
bool is_spinning_allowed();

}  // namespace opweld
