// Records the times of a plan's steps, and of the bodies and parts inside them.
#pragma once

#include "runtime/execution.h"

namespace opweld {

struct PlanProfile;

// Times and counts are sums over all runs of the plan. Shapes are those of the first run.
struct StepProfile {
  double seconds = 0;
  int64_t multiply_adds = 0;
  std::vector<Dims> output_shapes;
  // From a kernel that times each node of its operator's definition. Only the ratios count, since threads overlap.
  std::vector<double> part_seconds;
  std::vector<PlanProfile> bodies;
};

struct PlanProfile {
  std::string attribute;  // of the step's recipe, if this is a body
  int64_t run_count = 0;
  bool has_constant_shapes = true;
  std::vector<Dims> input_shapes;
  std::vector<StepProfile> steps;
};

// Runs `plan` in the current request, and adds that run to `profile`.
void run_profiled(const Plan& plan, Call& call, PlanProfile& profile);

// Runs the current step's subgraph, which is the recipe's `attribute`.
void run_body(const Kernel& body, Call& call, const char* attribute);

// Null unless the calling thread runs a step of a profiled request.
StepProfile* get_current_step_profile();

}  // namespace opweld
