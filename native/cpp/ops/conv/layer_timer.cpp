#include "ops/conv/layer_timer.h"

#include <atomic>
#include <chrono>
#include <deque>
#include <numeric>
#include <utility>

namespace opweld {
namespace {

using Clock = std::chrono::steady_clock;
using TickCount = std::atomic<Clock::rep>;

class TimedLayerRun : public LayerRun {
 public:
  TimedLayerRun(std::unique_ptr<LayerRun> run, TickCount& ticks) : run_(std::move(run)), ticks_(ticks) {}

  void compute_pixels(const ImageRows& input, Range pixels, Range panels, float* target,
                      int64_t target_stride) const override {
    const Clock::time_point start_time = Clock::now();
    run_->compute_pixels(input, pixels, panels, target, target_stride);
    ticks_ += (Clock::now() - start_time).count();
  }

 private:
  std::unique_ptr<LayerRun> run_;
  TickCount& ticks_;
};

// One call of run_stages: first each stage starts its run, and then all compute their pixels, interleaved.
struct StageTimes {
  StageTimes() { current = this; }
  ~StageTimes() { current = nullptr; }
  StageTimes(const StageTimes&) = delete;

  double restart_clock() {
    const Clock::time_point previous = std::exchange(timestamp, Clock::now());
    return std::chrono::duration<double>(timestamp - previous).count();
  }

  static inline thread_local StageTimes* current = nullptr;
  Clock::time_point timestamp = Clock::now();
  std::vector<double> start_seconds;
  std::deque<TickCount> compute_ticks;  // summed over all threads
};

}  // namespace

ChainTimer::ChainTimer(size_t layer_count) : profile_(layer_count > 1 ? get_current_step_profile() : nullptr) {
  if (profile_) profile_->part_seconds.resize(layer_count);
}

void ChainTimer::time_stages(size_t first_layer, std::vector<Stage>& stages, const ImageRows& input,
                             const ImageRows& result) const {
  if (!profile_) return run_stages(stages, input, result);
  StageTimes times;
  run_stages(stages, input, result);
  const double total_ticks = std::accumulate(times.compute_ticks.begin(), times.compute_ticks.end(), 0.0);
  const double seconds_per_tick = times.restart_clock() / std::max(total_ticks, 1.0);
  const std::lock_guard lock(mutex_);
  for (size_t index = 0; index < times.start_seconds.size(); ++index)
    profile_->part_seconds[first_layer + index] +=
        times.start_seconds[index] + times.compute_ticks[index] * seconds_per_tick;
}

std::unique_ptr<LayerRun> attach_layer_timer(std::unique_ptr<LayerRun> run) {
  StageTimes* const times = StageTimes::current;
  if (!times) return run;
  times->start_seconds.push_back(times->restart_clock());
  return std::make_unique<TimedLayerRun>(std::move(run), times->compute_ticks.emplace_back(0));
}

}  // namespace opweld
