#include "runtime/simulation.h"

#include <algorithm>
#include <chrono>
#include <ctime>
#include <queue>

namespace opweld {
namespace {

constexpr double kBarrierSeconds = 2e-6;

thread_local Simulation* current_simulation = nullptr;

double read_wall_clock() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// The wall clock, without the intervals in which the thread was preempted. One such interval would otherwise count in
// full for a whole loop. Reading the CPU time is a system call, so that is done only after kCheckSeconds.
class RunningClock {
 public:
  double read_seconds() {
    double wall_time = read_wall_clock();
    if (wall_time - checked_wall_time_ > kCheckSeconds) {
      timespec time;
      clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
      const double cpu_time = time.tv_sec + time.tv_nsec * 1e-9;
      const double gap = (wall_time - checked_wall_time_) - (cpu_time - checked_cpu_time_);
      if (gap > kMinGapSeconds) preempted_seconds_ += std::min(gap, wall_time - last_wall_time_);
      checked_wall_time_ = read_wall_clock();
      preempted_seconds_ += checked_wall_time_ - wall_time;  // the system call is not part of the run
      wall_time = checked_wall_time_;
      checked_cpu_time_ = cpu_time;
    }
    last_wall_time_ = wall_time;
    return wall_time - preempted_seconds_;
  }

 private:
  static constexpr double kCheckSeconds = 200e-6, kMinGapSeconds = 20e-6;

  double last_wall_time_ = read_wall_clock(), checked_wall_time_ = 0, checked_cpu_time_ = 0, preempted_seconds_ = 0;
};

thread_local RunningClock running_clock;

// Returns the time at which the last thread finishes.
double replay_tasks(const std::vector<TaskTimer>& timers) {
  const int thread_count = timers.size();
  using ThreadClock = std::pair<double, int>;
  std::priority_queue<ThreadClock, std::vector<ThreadClock>, std::greater<>> clocks;
  for (int thread = 0; thread < thread_count; ++thread)
    clocks.emplace(timers[thread].timestamps[1] - timers[thread].timestamps[0], thread);
  std::vector<size_t> next_timestamps(thread_count, 2);
  double end_time = 0;
  while (!clocks.empty()) {
    const auto [time, thread] = clocks.top();
    clocks.pop();
    end_time = time;
    for (int offset = 0; offset < thread_count; ++offset) {
      const int owner = (thread + offset) % thread_count;
      const std::vector<double>& timestamps = timers[owner].timestamps;
      if (next_timestamps[owner] == timestamps.size()) continue;
      const size_t index = next_timestamps[owner]++;
      clocks.emplace(time + timestamps[index] - timestamps[index - 1], thread);
      break;
    }
  }
  return end_time;
}

}  // namespace

void TaskTimer::record_task_boundary() { timestamps.push_back(running_clock.read_seconds()); }

Simulation::Simulation() { current_simulation = this; }

Simulation::~Simulation() { current_simulation = nullptr; }

Simulation* Simulation::get_current() { return current_simulation; }

void Simulation::simulate_loop(int thread_count, Callback<int, TaskTimer*> run_thread) {
  const double start_time = running_clock.read_seconds();
  std::vector<TaskTimer> timers(thread_count);
  for (int thread_index = 0; thread_index < thread_count; ++thread_index) {
    TaskTimer& timer = timers[thread_index];
    timer.timestamps.reserve(64);
    timer.record_task_boundary();
    run_thread(thread_index, &timer);
    if (timer.timestamps.size() == 1) timer.record_task_boundary();  // it threw before its first task
  }
  const double simulated_seconds = replay_tasks(timers) + kBarrierSeconds;
  saved_seconds_ += running_clock.read_seconds() - start_time - simulated_seconds;
}

double read_clock() {
  return current_simulation ? running_clock.read_seconds() - current_simulation->saved_seconds() : read_wall_clock();
}

}  // namespace opweld
