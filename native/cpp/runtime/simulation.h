// Estimates the run time on more cores than the machine has.
//
// A parallel loop runs its partitions in turn on one thread and times each task. The durations are then replayed on
// one clock per thread, with the work stealing of TaskQueue. Memory bandwidth and traffic between caches are ignored,
// so the resulting speed-up is an upper bound.
#pragma once

#include <vector>

#include "runtime/callback.h"

namespace opweld {

class TaskTimer {
 public:
  void record_task_boundary();

  std::vector<double> timestamps;  // in seconds: the thread's start, each task's start, and the last task's end
};

// While one exists, the parallel loops of the calling thread are simulated.
class Simulation {
 public:
  Simulation();
  ~Simulation();
  Simulation(const Simulation&) = delete;

  // Null outside a simulation.
  static Simulation* get_current();

  // Calls run_thread(thread_index, timer) for each thread in turn.
  void simulate_loop(int thread_count, Callback<int, TaskTimer*> run_thread);

  double saved_seconds() const { return saved_seconds_; }

 private:
  double saved_seconds_ = 0;
};

// A monotonic time in seconds. In a simulation, a parallel loop advances it by its simulated duration.
double read_clock();

}  // namespace opweld
