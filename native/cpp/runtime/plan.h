// A compiled graph: a list of steps over numbered slots.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// A plan is a kernel itself, so it can be the body of an If or a Loop.
class Plan : public Kernel {
 public:
  static constexpr int kOmitted = -1;

  struct Step {
    KernelPtr kernel;
    std::vector<int> inputs, outputs;  // slots
    std::string label;                 // names the node in errors
    std::vector<bool> is_last_use = {};
    const WeightPrefetcher* next_weights = nullptr;  // of the next step that streams weights
    BatchingTraits batching = {};
  };

  Plan(int slot_count, std::vector<int> inputs, std::vector<int> outputs, std::map<int, Tensor> constants,
       std::vector<Step> steps);

  void run(Call& call) const override;
  Layout accepts(int) const override { return Layout::any; }
  bool accepts_objects() const override { return true; }
  BatchingTraits get_batching_traits() const override { return {BatchingTraits::Mode::isolated, row_wise_bytes_}; }

  // Whether the producer of this output is the last consumer of this input.
  bool can_write_in_place(size_t output_index, size_t input_index) const;

 private:
  friend class Execution;

  void compute_lifetimes(std::vector<bool> is_live);
  void assign_registers();

  std::vector<int> inputs_, outputs_;
  std::vector<Step> steps_;
  std::vector<Tensor> constants_;
  // For each slot, its register, or ~index among the constants. Slots with disjoint lifetimes share a register.
  std::vector<int> locations_;
  std::vector<int> producers_, last_consumers_;  // for each slot, a step index or kOmitted
  int register_count_ = 0;
  int64_t row_wise_bytes_ = 0;
};

}  // namespace opweld
