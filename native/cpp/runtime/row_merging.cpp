#include "runtime/row_merging.h"

#include "runtime/copy.h"

namespace opweld {
namespace {

int resolve_row_axis_count(const Tensor& x, int row_axis_count) {
  return row_axis_count < 0 ? x.rank() + row_axis_count : row_axis_count;
}

class RowLayout {
 public:
  RowLayout(const std::vector<Call*>& calls, int row_axis_count) : row_axis_count_(row_axis_count) {
    for (const Call* call : calls) {
      check(call->input(0).rank() == calls[0]->input(0).rank(), "cannot merge inputs of different ranks");
      row_shapes_.push_back(call->input(0).dims.slice(0, row_axis_count));
      row_offsets_.push_back(row_offsets_.back() + row_shapes_.back().product());
    }
  }

  Dims get_trailing_shape(const Tensor& tensor) const { return tensor.dims.slice(row_axis_count_, tensor.rank()); }

  // All rows lie along the last row axis.
  Tensor allocate_merged(DType dtype, const Dims& trailing_shape) const {
    return Tensor::empty(dtype, Dims::filled(row_axis_count_ - 1, 1) + Dims{row_offsets_.back()} + trailing_shape);
  }

  // The rows of one call, in that call's shape.
  Tensor slice_rows(const Tensor& merged, size_t call_index) const {
    const int64_t first_row = row_offsets_[call_index], row_count = row_offsets_[call_index + 1] - first_row;
    return reshape_tensor(merged.sliced(row_axis_count_ - 1, first_row, row_count),
                          row_shapes_[call_index] + get_trailing_shape(merged));
  }

 private:
  int row_axis_count_;
  std::vector<Dims> row_shapes_;
  std::vector<int64_t> row_offsets_ = {0};
};

// Whether all calls have the same tensor, and it is broadcast over the rows, as a constant bias is.
bool is_shared_operand(const std::vector<Call*>& calls, size_t input_index) {
  const Tensor& first = calls[0]->inputs[input_index];
  return (first.rank() == 0 || first.size() == first.dim(-1)) &&
         std::all_of(calls.begin(), calls.end(), [&](Call* call) {
           const Tensor& other = call->inputs[input_index];
           return other.bytes == first.bytes && other.dims == first.dims && other.strides == first.strides;
         });
}

Tensor merge_input(const std::vector<Call*>& calls, size_t input_index, const RowLayout& layout) {
  const Tensor& first = calls[0]->inputs[input_index];
  if (!first || (input_index > 0 && is_shared_operand(calls, input_index))) return first;
  const auto get_row_shape = [&](const Tensor& input) {
    return input_index == 0 ? layout.get_trailing_shape(input) : Dims{input.rank() ? input.dim(-1) : 1};
  };
  const Tensor merged = layout.allocate_merged(first.dtype, get_row_shape(first));
  for (size_t call_index = 0; call_index < calls.size(); ++call_index) {
    const Tensor& input = calls[call_index]->inputs[input_index];
    check(input.dtype == first.dtype && get_row_shape(input) == get_row_shape(first), "cannot merge inputs of shapes ",
          first.dims, " and ", input.dims);
    copy_into(layout.slice_rows(merged, call_index), input);
  }
  return merged;
}

}  // namespace

int64_t count_rows(const Call& call, int row_axis_count) {
  const Tensor& x = call.optional(0);
  const int axis_count = resolve_row_axis_count(x, row_axis_count);
  return x.dtype != DType::object && axis_count > 0 && axis_count <= x.rank() ? x.dims.slice(0, axis_count).product()
                                                                              : 0;
}

void run_merged_rows(const Kernel& kernel, int row_axis_count, const std::vector<Call*>& calls) {
  const RowLayout layout(calls, resolve_row_axis_count(calls[0]->input(0), row_axis_count));
  Call merged;
  for (size_t index = 0; index < calls[0]->inputs.size(); ++index)
    merged.inputs.push_back(merge_input(calls, index, layout));
  merged.outputs.resize(calls[0]->outputs.size());
  invoke_kernel(kernel, merged);
  for (size_t index = 0; index < merged.outputs.size(); ++index) {
    const Tensor output = to_strided(merged.outputs[index]);
    for (size_t call_index = 0; call_index < calls.size(); ++call_index)
      calls[call_index]->outputs[index] = layout.slice_rows(output, call_index);
  }
}

}  // namespace opweld
