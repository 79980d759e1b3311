#include "runtime/plan.h"

#include <utility>

#include "runtime/execution.h"

namespace opweld {

Plan::Plan(int slot_count, std::vector<int> inputs, std::vector<int> outputs, std::map<int, Tensor> constants,
           std::vector<Step> steps)
    : inputs_(std::move(inputs)),
      outputs_(std::move(outputs)),
      steps_(std::move(steps)),
      locations_(slot_count),
      producers_(slot_count, kOmitted),
      last_consumers_(slot_count, kOmitted) {
  std::vector<bool> is_live(slot_count);
  for (auto& [slot, tensor] : constants) {
    locations_.at(slot) = ~static_cast<int>(constants_.size());
    constants_.push_back(std::move(tensor));
    is_live[slot] = true;
  }
  for (int slot : outputs_) is_live.at(slot) = true;
  compute_lifetimes(std::move(is_live));
  assign_registers();
  const WeightPrefetcher* next_weights = nullptr;
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    step->next_weights = next_weights;
    if (const WeightPrefetcher* weights = step->kernel->get_weight_prefetcher()) next_weights = weights;
    step->batching = step->kernel->get_batching_traits();
    row_wise_bytes_ += step->batching.weight_bytes;
  }
}

void Plan::compute_lifetimes(std::vector<bool> is_live) {
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    for (int& slot : step->outputs)
      if (!is_live.at(slot)) slot = kOmitted;
    step->is_last_use.resize(step->inputs.size());
    for (size_t index = step->inputs.size(); index-- > 0;)
      if (const int slot = step->inputs[index]; slot != kOmitted) {
        step->is_last_use[index] = !is_live.at(slot);
        is_live[slot] = true;
      }
  }
}

void Plan::assign_registers() {
  std::vector<int> free_registers;
  const auto assign_register = [&](int slot) {
    if (free_registers.empty()) free_registers.push_back(register_count_++);
    locations_.at(slot) = free_registers.back();
    free_registers.pop_back();
  };
  for (int slot : inputs_) assign_register(slot);
  for (const Step& step : steps_) {
    const int step_index = &step - steps_.data();
    for (size_t index = 0; index < step.inputs.size(); ++index)
      if (step.is_last_use[index]) {
        free_registers.push_back(locations_[step.inputs[index]]);
        last_consumers_[step.inputs[index]] = step_index;
      }
    for (int slot : step.outputs)
      if (slot != kOmitted) {
        assign_register(slot);
        producers_[slot] = step_index;
      }
  }
}

bool Plan::can_write_in_place(size_t output_index, size_t input_index) const {
  const int producer = producers_[outputs_.at(output_index)];
  return producer != kOmitted && producer == last_consumers_[inputs_.at(input_index)];
}

void Plan::run(Call& call) const { Execution(*this, call).run_to_end(); }

}  // namespace opweld
