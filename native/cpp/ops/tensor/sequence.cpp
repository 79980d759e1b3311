// ONNX's operators on sequences of tensors. Elements are shared, never copied.
#include "runtime/sequence.h"

#include "ops/tensor/concat.h"
#include "ops/tensor/gather.h"
#include "runtime/copy.h"

namespace opweld {
namespace {

int64_t read_position(const Tensor& tensor) {
  check(tensor.size() == 1, "position must have 1 element; got shape ", tensor.dims);
  return tensor.to_integers()[0];
}

// Moves the items if `sequence` is their only owner, so that a Loop appends in constant time.
Sequence move_items(const Tensor& sequence) {
  if (sequence.storage.use_count() == 1) return std::move(get_sequence_items(sequence));
  return get_sequence_items(sequence);
}

Tensor build_sequence(Call& call) { return make_sequence(std::move(call.inputs)); }

Tensor get_length(Call& call) {
  const Tensor result = Tensor::empty(DType::i64, {});
  *result.data<int64_t>() = get_sequence_items(call.input(0)).size();
  return result;
}

Tensor get_item(Call& call) {
  const Sequence& items = get_sequence_items(call.input(0));
  return items[normalize_index(read_position(call.input(1)), items.size())];
}

Tensor insert_item(Call& call) {
  Sequence items = move_items(call.input(0));
  const int64_t size = items.size(), index = call.has(2) ? read_position(call.input(2)) : size;
  check(items.empty() || items[0].dtype == call.input(1).dtype, "the tensor must have the sequence's element type ",
        items.empty() ? DType::none : items[0].dtype, "; got ", call.input(1).dtype);
  items.insert(items.begin() + (index == size ? size : normalize_index(index, size)), call.input(1));
  return make_sequence(std::move(items));
}

Tensor remove_item(Call& call) {
  Sequence items = move_items(call.input(0));
  items.erase(items.begin() + normalize_index(call.has(1) ? read_position(call.input(1)) : -1, items.size()));
  return make_sequence(std::move(items));
}

Tensor split_to_sequence(const Call& call, int64_t axis_attribute, bool keeps_axis) {
  const Tensor& input = call.input(0);
  const int axis = normalize_axis(axis_attribute, input.rank());
  const int64_t size = input.dims[axis];
  std::vector<int64_t> lengths;
  if (call.has(1) && call.input(1).rank() > 0) {
    lengths = to_dense(call.input(1)).to_integers();
  } else {
    const int64_t chunk_size = call.has(1) ? call.input(1).to_integers()[0] : 1;
    check(chunk_size > 0, "split must be positive; got ", chunk_size);
    for (int64_t remaining = size; remaining > 0; remaining -= chunk_size)
      lengths.push_back(std::min(chunk_size, remaining));
  }
  const Dims without_axis = input.dims.slice(0, axis) + input.dims.slice(axis + 1, input.rank());
  Sequence parts;
  int64_t start = 0;
  for (const int64_t count : lengths) {
    check(count >= 0 && count <= size - start, "split must be non-negative and sum to ", size, "; got ", count,
          " at offset ", start);
    const Tensor part = input.sliced(axis, start, count);
    parts.push_back(keeps_axis || call.has(1) ? part : reshape_tensor(part, without_axis));
    start += count;
  }
  check(start == size, "split must sum to ", size, "; got ", start);
  return make_sequence(std::move(parts));
}

Tensor concat_sequence(const Tensor& sequence, const Kernel& concat, int64_t axis_attribute, bool adds_axis) {
  Call concat_call{get_sequence_items(sequence), {Tensor()}};
  check(!concat_call.inputs.empty(), "input_sequence must have at least 1 tensor; got 0");
  for (Tensor& item : concat_call.inputs) {
    if (!adds_axis) break;
    const int axis = normalize_axis(axis_attribute, item.rank() + 1);
    item = reshape_tensor(item, item.dims.slice(0, axis) + Dims{1} + item.dims.slice(axis, item.rank()));
  }
  invoke_kernel(concat, concat_call);
  return concat_call.output();
}

template <class Function>
KernelPtr make_sequence_kernel(Function function) {
  struct SequenceKernel : Kernel {
    Function function;
    explicit SequenceKernel(Function function) : function(std::move(function)) {}
    void run(Call& call) const override { call.output() = function(call); }
    Layout accepts(int) const override { return Layout::strided; }
    bool accepts_objects() const override { return true; }
  };
  return std::make_shared<SequenceKernel>(std::move(function));
}

// op, and ONNX's attributes.
KernelPtr make_sequence(const Attributes& attributes) {
  const std::string& op = attributes["op"].text();
  const int64_t axis = attributes.integer("axis", 0);
  if (op == "SplitToSequence")
    return make_sequence_kernel([axis, keeps_axis = attributes.integer("keepdims", 1)](Call& call) {
      return split_to_sequence(call, axis, keeps_axis);
    });
  if (op == "ConcatFromSequence")
    return make_sequence_kernel([axis, concat = make_concat(attributes), adds_axis = attributes.integer("new_axis", 0)](
                                    Call& call) { return concat_sequence(call.input(0), *concat, axis, adds_axis); });
  static const std::map<std::string, Tensor (*)(Call&)> functions = {
      {"SequenceEmpty", build_sequence}, {"SequenceConstruct", build_sequence}, {"SequenceLength", get_length},
      {"SequenceAt", get_item},          {"SequenceInsert", insert_item},       {"SequenceErase", remove_item}};
  return make_sequence_kernel(functions.at(op));
}

const KernelFactory factory("sequence", make_sequence);

}  // namespace
}  // namespace opweld
