// Runs the instructions of an element-wise program on one tile.
#pragma once

#include <array>
#include <bitset>

#include "ops/tensor/elementwise.h"

namespace opweld {

constexpr size_t kMaxRegisters = 64;
using RegisterSet = std::bitset<kMaxRegisters>;

// Throws unless the inputs are numeric, the registers number at most kMaxRegisters, and each is written before a read.
void validate_program(const std::vector<Instruction>& program, const std::vector<const Tensor*>& inputs);

// At least `element_count` floats for this thread, aligned to a cache line and valid until its next call.
float* get_program_scratch(int64_t element_count);

// Consecutive add, sub and mul instructions form a group if each result is read only by the next instruction.
// A group's intermediate results stay in vector registers.
class TileProgram {
 public:
  // The registers in `ungrouped` join no group.
  TileProgram(const std::vector<Instruction>& program, int input_count, RegisterSet ungrouped = {});

  int get_slot(int register_index) const { return slots_[register_index]; }
  int slot_count() const { return *std::max_element(slots_.begin(), slots_.end()) + 1; }

  // The last register of the group that starts at `first`, which may be `first` itself.
  int find_group_end(int first) const;

  // Computes registers `first` to `last`, of which only the last is stored at `target` and set in `registers`.
  void run_group(int first, int last, simd::Operand* registers, float* target, int64_t row_stride, int64_t rows,
                 int64_t columns) const;

 private:
  const Instruction& get_instruction(int register_index) const { return program_[register_index - input_count_]; }

  const std::vector<Instruction>& program_;
  int input_count_;
  std::vector<int> slots_;
  RegisterSet continues_group_;
};

}  // namespace opweld
