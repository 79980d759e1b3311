#include "runtime/profiler.h"

#include <utility>

#include "runtime/request.h"

namespace opweld {
namespace {

// One run of one plan.
struct ProfiledRun {
  explicit ProfiledRun(PlanProfile& total) : total(total), outer(std::exchange(current, this)) {}
  ~ProfiledRun() { current = outer; }
  ProfiledRun(const ProfiledRun&) = delete;

  static inline thread_local ProfiledRun* current = nullptr;
  PlanProfile& total;
  ProfiledRun* outer;
  const Request* request = Request::get_current();  // a kernel in Python may run another session
  Profile finished_steps;
};

}  // namespace

void run_profiled(const Plan& plan, Call& call, PlanProfile& profile) {
  std::vector<Dims> input_shapes;
  for (const Tensor& input : call.inputs) input_shapes.push_back(input.dims);
  ProfiledRun run(profile);
  Execution(plan, call).run_to_end(&run.finished_steps);
  const bool is_first_run = profile.run_count++ == 0;
  if (is_first_run) profile.input_shapes = input_shapes;
  profile.has_constant_shapes &= input_shapes == profile.input_shapes;
  profile.steps.resize(run.finished_steps.seconds.size());
  for (size_t index = 0; index < profile.steps.size(); ++index) {
    StepProfile& step = profile.steps[index];
    step.seconds += run.finished_steps.seconds[index];
    step.multiply_adds += run.finished_steps.multiply_adds[index];
    if (is_first_run) step.output_shapes = run.finished_steps.output_shapes[index];
    profile.has_constant_shapes &= step.output_shapes == run.finished_steps.output_shapes[index];
  }
}

void run_body(const Kernel& body, Call& call, const char* attribute) {
  StepProfile* const step = get_current_step_profile();
  const Plan* const plan = step ? dynamic_cast<const Plan*>(&body) : nullptr;
  if (!plan) return body.run(call);
  auto profile = std::find_if(step->bodies.begin(), step->bodies.end(),
                              [&](const PlanProfile& item) { return item.attribute == attribute; });
  if (profile == step->bodies.end()) {
    profile = step->bodies.emplace(profile);
    profile->attribute = attribute;
  }
  run_profiled(*plan, call, *profile);
}

StepProfile* get_current_step_profile() {
  ProfiledRun* const run = ProfiledRun::current;
  if (!run || run->request != Request::get_current()) return nullptr;
  const size_t index = run->finished_steps.seconds.size();
  if (index >= run->total.steps.size()) run->total.steps.resize(index + 1);
  return &run->total.steps[index];
}

}  // namespace opweld
