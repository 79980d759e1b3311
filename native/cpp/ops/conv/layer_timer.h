// Divides the time of a chain among its layers, in a profiled request.
#pragma once

#include <mutex>

#include "ops/conv/layer_stream.h"
#include "runtime/profiler.h"

namespace opweld {

// Must be constructed on the request's thread.
class ChainTimer {
 public:
  explicit ChainTimer(size_t layer_count);

  // Calls run_stages, from any thread. `first_layer` is the index of stages[0] in the chain.
  void time_stages(size_t first_layer, std::vector<Stage>& stages, const ImageRows& input,
                   const ImageRows& result) const;

 private:
  StepProfile* profile_;
  mutable std::mutex mutex_;
};

// run_stages passes each stage's run through this function, in order. Outside a profile, it returns `run`.
std::unique_ptr<LayerRun> attach_layer_timer(std::unique_ptr<LayerRun> run);

}  // namespace opweld
