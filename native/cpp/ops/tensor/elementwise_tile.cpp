#include "ops/tensor/elementwise_tile.h"

namespace opweld {
namespace {

using simd::MapKind;

bool is_commutative(const Instruction& instruction) {
  return instruction.map.kind == MapKind::add || instruction.map.kind == MapKind::mul;
}

bool is_arithmetic(const Instruction& instruction) {
  return is_commutative(instruction) || instruction.map.kind == MapKind::sub;
}

}  // namespace

void validate_program(const std::vector<Instruction>& program, const std::vector<const Tensor*>& inputs) {
  check(!program.empty() && !inputs.empty() && inputs.size() + program.size() <= kMaxRegisters,
        "an element-wise program requires inputs and instructions, at most ", kMaxRegisters, " in total; got ",
        inputs.size(), " and ", program.size());
  for (const Tensor* input : inputs) dispatch_numeric_type(input->dtype, [](auto) {});
  int register_count = inputs.size();
  for (const auto& [map, x, y] : program) {
    check(std::min(x, y) >= 0 && std::max(x, y) < register_count, "an instruction reads the registers ", x, " and ", y,
          "; expected 0 to ", register_count - 1);
    ++register_count;
  }
}

float* get_program_scratch(int64_t element_count) {
  thread_local std::vector<float> storage;
  if (storage.size() < size_t(element_count) + 16) storage.resize(element_count + 16);
  return reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(storage.data()), 64));
}

std::vector<int> assign_slots(const std::vector<Instruction>& program, int input_count) {
  std::vector<int> slots(input_count + program.size());
  int last_read[kMaxRegisters] = {}, live_until[kMaxRegisters] = {};
  for (size_t index = 0; index < program.size(); ++index)
    for (int operand : {program[index].x, program[index].y})
      if (operand >= 0) last_read[operand] = input_count + index;
  for (int index = 0; index < int(slots.size()); ++index) {
    const auto is_free = [index](int last_use) { return last_use <= index; };
    slots[index] = index < input_count ? index : std::find_if(live_until, live_until + index, is_free) - live_until;
    live_until[slots[index]] = last_read[index];
  }
  return slots;
}

TileProgram::TileProgram(const std::vector<Instruction>& program, int input_count, RegisterSet ungrouped)
    : program_(program), input_count_(input_count), slots_(assign_slots(program, input_count)) {
  int read_counts[kMaxRegisters] = {};
  for (const Instruction& instruction : program) {
    ++read_counts[instruction.x];
    ++read_counts[instruction.y];
  }
  for (int index = input_count + 1; index < int(slots_.size()); ++index) {
    const int previous = index - 1;
    const Instruction& instruction = get_instruction(index);
    continues_group_[index] = is_arithmetic(instruction) && is_arithmetic(get_instruction(previous)) &&
                              read_counts[previous] == 1 && !ungrouped[index] && !ungrouped[previous] &&
                              (instruction.x == previous || (instruction.y == previous && is_commutative(instruction)));
  }
}

int TileProgram::find_group_end(int first) const {
  while (first + 1 < int(slots_.size()) && continues_group_[first + 1]) ++first;
  return first;
}

void TileProgram::run_group(int first, int last, simd::Operand* registers, float* target, int64_t row_stride,
                            int64_t rows, int64_t columns) const {
  const Instruction& head = get_instruction(first);
  const simd::Operand x = registers[head.x], y = registers[head.y];
  registers[last] = {target, row_stride, false};
  if (first == last) return OPWELD_SIMD(map_tile)(head.map, target, row_stride, x, y, rows, columns);
  thread_local std::array<simd::PostOp, kMaxRegisters> storage;
  simd::PostOp* const items = storage.data();
  items[0] = {head.map, y};
  for (int index = first + 1; index <= last; ++index) {
    const Instruction& instruction = get_instruction(index);
    items[index - first] = {instruction.map, registers[instruction.x == index - 1 ? instruction.y : instruction.x]};
  }
  OPWELD_SIMD(map_arithmetic)({items, last - first + 1}, target, row_stride, x, rows, columns);
}

}  // namespace opweld
