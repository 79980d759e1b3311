// Element-wise programs that contain reductions, such as norms and softmax variants.
#pragma once

#include "ops/tensor/elementwise.h"
#include "ops/tensor/reduce.h"

namespace opweld {

// Makes an identity instruction reduce its operand. The reduced axes keep a size of 1.
struct ProgramReduction {
  Fold fold;
  bool is_mean;
  Dims axes;
};

// By instruction index.
using ProgramReductions = std::map<int, ProgramReduction>;

// Makes one pass over memory if all reductions have the same axes, which are adjacent in memory and fit in a tile.
// Otherwise it makes one pass per reduction, and one for the result. The thread count does not affect that choice.
Tensor run_program(const std::vector<Instruction>& program, const ProgramReductions& reductions,
                   const std::vector<const Tensor*>& inputs);

}  // namespace opweld
