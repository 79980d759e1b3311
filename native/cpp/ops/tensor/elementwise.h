// Float32 element-wise operators, alone or as a program that makes one pass over memory.
#pragma once

#include "runtime/kernel.h"
#include "ukernels/map.h"

namespace opweld {

// Parses the first three items: name, alpha, beta.
simd::Map parse_map(const Attribute::List& items);
inline bool is_binary(const simd::Map& map) { return map.kind < simd::MapKind::identity; }

// Registers are numbered: first the inputs, then each instruction's result. The last one is the program's result.
struct Instruction {
  simd::Map map;
  int x, y;
};

// Maps each register to a scratch slot. Input i has slot i, and a slot is reused after its register's last read, so a
// long program stays in the L1 cache. Negative operands are ignored.
std::vector<int> assign_slots(const std::vector<Instruction>& program, int input_count);

// Inputs of other numeric types are converted to float32.
Tensor run_program(const std::vector<Instruction>& program, const std::vector<const Tensor*>& inputs);

// program: a list of (name, alpha, beta, x, y). A reduction has its axes as a sixth item.
KernelPtr make_elementwise(const Attributes& attributes);

}  // namespace opweld
