// One request's progress through a plan. It can pause between steps and resume on another thread.
#pragma once

#include "runtime/plan.h"

namespace opweld {

// One entry per step of the plan.
struct Profile {
  std::vector<double> seconds;
  std::vector<std::vector<Dims>> output_shapes;
  std::vector<int64_t> multiply_adds;
};

class Execution {
 public:
  // Takes the inputs of `call`, and sets its outputs after the last step.
  Execution(const Plan& plan, Call& call);

  bool is_finished() const { return frames_.empty(); }
  // The pending step, and its call, whose inputs are set.
  const Plan::Step& step() const { return frames_.back().plan->steps_[frames_.back().step_index]; }
  Call& step_call() { return step_call_; }
  // The elements of the pending step's inputs, without constants.
  int64_t count_input_elements() const;

  // Runs the pending step. For an If, it enters the branch, whose steps follow.
  void run_step();
  // Proceeds after step_call().outputs have been set.
  void complete_step();
  void run_to_end(Profile* profile = nullptr);

 private:
  struct Frame {
    const Plan* plan;
    std::vector<Tensor> registers;
    size_t step_index = 0;

    const Tensor& get_tensor(int slot) const;
  };

  void push_frame(const Plan& plan, Call& call);
  // Sets the inputs of the pending step, or leaves the frame if it has none.
  void prepare_step();
  [[noreturn]] void raise_step_error(const std::string& cause) const;

  Call& call_;
  Call step_call_;
  std::vector<Frame> frames_;
  Profile* profile_ = nullptr;
};

}  // namespace opweld
