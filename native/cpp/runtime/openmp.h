// oneDNN runs its primitives on OpenMP threads. This file holds every OpenMP call, and uses only the public API, so
// the runtime may be GCC's, LLVM's or Intel's.
#pragma once

#include <vector>

#include "runtime/callback.h"

namespace opweld {

// Sets the thread count of the calling thread's OpenMP regions, and restores the previous settings afterwards.
class OpenMpThreadCount {
 public:
  explicit OpenMpThreadCount(int thread_count);
  ~OpenMpThreadCount();
  OpenMpThreadCount(const OpenMpThreadCount&) = delete;

 private:
  int previous_thread_count_, previous_is_dynamic_;
};

// Gives the calling thread a team of exactly `thread_count` threads in its subnormal mode, or returns false.
bool try_acquire_openmp_team(int thread_count);

// Ends a request. Only a thread that makes consecutive requests retains its team, which bounds the thread count.
void release_unused_openmp_team();

// The team spins for milliseconds after a primitive, and pool workers would compete with it for the cores. If it is
// still spinning, calls body(thread_index) on it for each index below `thread_count`. Otherwise returns false.
bool try_run_on_openmp_team(int thread_count, Callback<int> body);
void record_openmp_activity();

// The CPUs of each place under OMP_PROC_BIND, or an empty list.
const std::vector<std::vector<int>>& get_openmp_places();

// OMP_THREAD_LIMIT.
int get_openmp_thread_limit();

}  // namespace opweld
