#include "ops/matmul/post_ops.h"

#include "ops/conv/window.h"
#include "runtime/copy.h"

namespace opweld {
namespace {

bool has_operand(const simd::PostOp& item) {
  return item.x == simd::kOperandSlot || (is_binary(item.map) && item.y == simd::kOperandSlot);
}

Instruction parse_post_op(const Attribute::List& fields, int index) {
  const simd::Map map = parse_map(fields);
  if (fields.size() == 3) return {map, index, is_binary(map) ? simd::kOperandSlot : index};
  const int x = fields.at(3).integer(), y = is_binary(map) ? fields.at(4).integer() : x;
  check(std::min(x, y) >= simd::kOperandSlot && std::max(x, y) <= index && (!is_binary(map) || std::max(x, y) >= 0),
        "post-op ", index, " has the arguments ", x, " and ", y, "; expected -1 to ", index, ", and at most one -1");
  return {map, x, y};
}

}  // namespace

PostOps::PostOps(const Attributes& attributes, const std::string& name) {
  if (!attributes.has(name)) return;
  for (const Attribute& item : attributes[name].list()) program_.push_back(parse_post_op(item.list(), program_.size()));
  check(program_.size() <= simd::kMaxPostOps, "expected at most ", simd::kMaxPostOps, " post-ops; got ",
        program_.size());
  std::vector<int> slots = assign_slots(program_, 1);
  slots.back() = 0;
  const auto get_slot = [&](int argument) -> int8_t { return argument < 0 ? simd::kOperandSlot : slots[argument]; };
  for (const Instruction& instruction : program_)
    items_.push_back(
        {instruction.map, {}, get_slot(instruction.x), get_slot(instruction.y), get_slot(items_.size() + 1)});
}

size_t PostOps::get_first_operand_index(const Call& call) const {
  const size_t count = std::count_if(items_.begin(), items_.end(), has_operand);
  check(count < call.inputs.size(), "post_ops with ", count, " operands require at least ", count + 1, " inputs; got ",
        call.inputs.size());
  return call.inputs.size() - count;
}

Tensor PostOps::apply(Tensor result, const Call& call) const {
  if (empty()) return result;
  std::vector<const Tensor*> inputs{&result};
  for (size_t index = get_first_operand_index(call); index < call.inputs.size(); ++index)
    inputs.push_back(&call.input(index));
  std::vector<Instruction> program;
  int operand_count = 0;
  const auto get_register = [&](int argument) -> int {
    return argument < 0 ? operand_count : argument == 0 ? 0 : inputs.size() + argument - 1;
  };
  for (const Instruction& instruction : program_) {
    operand_count += std::min(instruction.x, instruction.y) < 0;
    program.push_back({instruction.map, get_register(instruction.x), get_register(instruction.y)});
  }
  return run_program(program, inputs);
}

bool PostOps::can_overwrite_addend(const Dims& shape, const Call& call) const {
  if (empty() || items_[0].map.kind != simd::MapKind::add || !items_[0].is_in_place() || !has_operand(items_[0]))
    return false;
  const Tensor& addend = call.input(get_first_operand_index(call));
  // With one channel, the addend counts as broadcast, and is read only after the result is stored.
  return addend.dims == shape && shape[1] > 1 && addend.is_reusable() &&
         addend.transposed(get_channels_last_order(shape.size())).is_dense();
}

BoundPostOps PostOps::bind(const Dims& shape, const Call& call, const Dims& order) const {
  BoundPostOps bound;
  size_t next = get_first_operand_index(call);
  for (simd::PostOp item : items_) {
    if (has_operand(item)) {
      Tensor expanded = call.input(next++).broadcast_to(shape);
      if (!order.empty()) expanded = expanded.transposed(order);
      const int64_t columns = expanded.dim(-1);
      Tensor matrix = reshape_tensor(expanded, {expanded.dims.slice(0, expanded.rank() - 1).product(), columns});
      if (matrix.strides[1] != 0) matrix = to_dense_rows(matrix);
      item.operand = {matrix.data<float>(), matrix.strides[0], matrix.strides[1] == 0};
      bound.operands.push_back(std::move(matrix));
    }
    bound.items.push_back(item);
  }
  return bound;
}

ImageEpilogue::ImageEpilogue(const PostOps& post_ops, const Dims& shape, const Call& call) {
  if (post_ops.empty()) return;
  // An operand with one row per image is not a matrix over the pixels. Its first row is bound, and advanced later.
  Call first_image = call;
  std::vector<int64_t> operand_strides;
  image_pixels_ = shape.slice(2, shape.size()).product();
  for (size_t index = 1; index < first_image.inputs.size(); ++index) {
    Tensor& operand = first_image.inputs[index];
    const bool per_image =
        shape[0] > 1 && image_pixels_ > 1 && operand.dims == shape.slice(0, 2) + Dims::filled(shape.size() - 2, 1);
    if (per_image) operand = to_dense(operand).sliced(0, 0, 1);
    operand_strides.push_back(per_image ? shape[1] : 0);
  }
  bound_ = post_ops.bind(shape, first_image, get_channels_last_order(shape.size()));
  if (std::count(operand_strides.begin(), operand_strides.end(), shape[1])) {
    auto stride = operand_strides.begin();
    for (const simd::PostOp& item : bound_.items) strides_.push_back(has_operand(item) ? *stride++ : 0);
    image_strides_ = strides_.data();
  }
  split_post_ops(bound_.items.data(), bound_.items.size());
}

}  // namespace opweld
