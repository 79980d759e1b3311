#include "runtime/execution.h"

#include <utility>

#include "runtime/request.h"
#include "runtime/simulation.h"

namespace opweld {

const Tensor& Execution::Frame::get_tensor(int slot) const {
  const int location = plan->locations_[slot];
  return location < 0 ? plan->constants_[~location] : registers[location];
}

Execution::Execution(const Plan& plan, Call& call) : call_(call) {
  Request::get_current()->raise_expected_work(plan.row_wise_bytes_ / 16);
  push_frame(plan, call);
  prepare_step();
}

void Execution::push_frame(const Plan& plan, Call& call) {
  check(call.inputs.size() == plan.inputs_.size(), "the graph requires ", plan.inputs_.size(), " inputs; got ",
        call.inputs.size());
  Frame frame{&plan, std::vector<Tensor>(plan.register_count_)};
  for (size_t index = 0; index < plan.inputs_.size(); ++index)
    frame.registers[plan.locations_[plan.inputs_[index]]] = std::move(call.inputs[index]);
  frames_.push_back(std::move(frame));
}

void Execution::prepare_step() {
  Frame& frame = frames_.back();
  const Plan& plan = *frame.plan;
  step_call_.inputs.clear();
  step_call_.outputs.clear();
  if (frame.step_index == plan.steps_.size()) {
    std::vector<Tensor>& outputs = (frames_.size() == 1 ? call_ : step_call_).outputs;
    outputs.clear();
    for (int slot : plan.outputs_) outputs.push_back(frame.get_tensor(slot));
    frames_.pop_back();
    if (!is_finished()) complete_step();
    return;
  }
  const Plan::Step& step = this->step();
  for (size_t index = 0; index < step.inputs.size(); ++index) {
    const int slot = step.inputs[index];
    if (slot == Plan::kOmitted)
      step_call_.inputs.emplace_back();
    else if (step.is_last_use[index])
      step_call_.inputs.push_back(std::move(frame.registers[plan.locations_[slot]]));
    else
      step_call_.inputs.push_back(frame.get_tensor(slot));
  }
  step_call_.outputs.resize(step.outputs.size());
}

int64_t Execution::count_input_elements() const {
  int64_t element_count = 0;
  for (size_t index = 0; index < step_call_.inputs.size(); ++index)
    if (step_call_.has(index) && frames_.back().plan->locations_[step().inputs[index]] >= 0)
      element_count += step_call_.inputs[index].size();
  return element_count;
}

void Execution::run_step() {
  Request::run_checkpoint();
  const Plan::Step& step = this->step();
  // In a profile, an If runs as a kernel, which times its branch.
  const bool is_branch = step.batching.mode == BatchingTraits::Mode::branch && !profile_;
  Request::get_current()->set_next_weights(step.next_weights);
  try {
    if (is_branch)
      push_frame(step.kernel->select_branch(step_call_), step_call_);
    else
      invoke_kernel(*step.kernel, step_call_);
  } catch (const std::exception& error) {
    raise_step_error(error.what());
  }
  is_branch ? prepare_step() : complete_step();
}

void Execution::complete_step() {
  Frame& frame = frames_.back();
  const std::vector<int>& slots = step().outputs;
  if (profile_) {
    auto& shapes = profile_->output_shapes.emplace_back();
    for (const Tensor& output : step_call_.outputs) shapes.push_back(output.dims);
    profile_->multiply_adds.push_back(std::exchange(step_call_.multiply_adds, 0));
  }
  for (size_t index = 0; index < slots.size(); ++index) {
    if (slots[index] == Plan::kOmitted) continue;
    if (index >= step_call_.outputs.size() || !step_call_.outputs[index])
      raise_step_error("the kernel did not produce output " + std::to_string(index));
    frame.registers[frame.plan->locations_[slots[index]]] = std::move(step_call_.outputs[index]);
  }
  ++frame.step_index;
  prepare_step();
}

void Execution::run_to_end(Profile* profile) {
  profile_ = profile;
  while (!is_finished()) {
    const double start_time = profile ? read_clock() : 0;
    run_step();
    if (profile) profile->seconds.push_back(read_clock() - start_time);
  }
}

void Execution::raise_step_error(const std::string& cause) const {
  std::string labels;
  for (const Frame& frame : frames_) labels += frame.plan->steps_[frame.step_index].label + ": ";
  fail(labels, cause);
}

}  // namespace opweld
