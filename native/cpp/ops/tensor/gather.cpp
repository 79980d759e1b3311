#include "ops/tensor/gather.h"

#include <cstring>

#include "ops/tensor/scalar_ops.h"
#include "runtime/copy.h"

namespace opweld {
namespace {

// For each of the `outer_count` slices of `data`, copies `block_size` elements from each of `offsets` to `result`.
void copy_blocks(const Tensor& result, const Tensor& data, const std::vector<int64_t>& offsets, int64_t block_size,
                 int64_t outer_count = 1) {
  if (result.size() == 0) return;
  const int64_t count = offsets.size(), outer_stride = data.size() / outer_count;
  dispatch_element_size(data.dtype, [&](auto zero) {
    using T = decltype(zero);
    parallel_for(outer_count * count, result.size(), [&](int64_t begin, int64_t end) {
      T* output = reinterpret_cast<T*>(result.bytes) + begin * block_size;
      const T* input = reinterpret_cast<const T*>(data.bytes) + begin / count * outer_stride;
      for (int64_t remaining = end - begin, first = begin % count; remaining > 0; first = 0, input += outer_stride) {
        const int64_t *offset = offsets.data() + first, run_length = std::min(remaining, count - first),
                      width = block_size;
        if (width == 1)
          for (int64_t column = 0; column < run_length; ++column) output[column] = input[offset[column]];
        else
          for (int64_t column = 0; column < run_length; ++column)
            std::memcpy(output + column * width, input + offset[column], width * sizeof(T));
        output += run_length * width;
        remaining -= run_length;
      }
    });
  });
}

}  // namespace

Tensor gather_slices(const Tensor& data, int axis, std::vector<int64_t> indices, const Dims& index_dims) {
  const Dims outer_dims = data.dims.slice(0, axis), inner_dims = data.dims.slice(axis + 1, data.rank());
  const Dims shape = outer_dims + index_dims + inner_dims;
  const int64_t size = data.dims[axis], block_size = inner_dims.product();
  if (indices.size() == 1) return reshape_tensor(data.sliced(axis, normalize_index(indices[0], size), 1), shape);
  for (int64_t& index : indices) index = normalize_index(index, size) * block_size;
  const Tensor result = Tensor::empty(data.dtype, shape);
  copy_blocks(result, to_dense(data), indices, block_size, outer_dims.product());
  return result;
}

ElementIndices::ElementIndices(const Dims& data, const Tensor& indices, int64_t axis_attribute)
    : indices_(to_dense(cast(indices, DType::i64))), strides_(compute_dense_strides(data)) {
  const int axis = normalize_axis(axis_attribute, data.size());
  bool is_valid = indices.rank() == data.size();
  for (int other = 0; is_valid && other < data.size(); ++other)
    is_valid = other == axis || indices.dims[other] <= data[other];
  check(is_valid, "indices must have the rank of data and no larger dimension except on axis ", axis, "; got indices ",
        indices.dims, " and data ", data);
  column_count_ = indices.dims.back();
  axis_size_ = data[axis];
  axis_stride_ = std::exchange(strides_[axis], 0);
}

int64_t ElementIndices::get_row_offset(int64_t row) const {
  int64_t start = 0;
  for (int axis = indices_.rank() - 2; row > 0; row /= indices_.dims[axis--])
    start += row % indices_.dims[axis] * strides_[axis];
  return start;
}

TupleIndices::TupleIndices(const Dims& data, const Tensor& indices, int64_t batch_dims) {
  const int64_t tuple_size = indices.dim(-1);
  check(batch_dims >= 0 && batch_dims < indices.rank() && tuple_size <= data.size() - batch_dims &&
            data.slice(0, batch_dims) == indices.dims.slice(0, batch_dims),
        "indices must share batch_dims=", batch_dims,
        " leading dimensions with data, and index at most the remaining axes; got indices ", indices.dims, " and data ",
        data);
  const Dims tuple_dims = indices.dims.slice(0, indices.rank() - 1),
             inner_dims = data.slice(batch_dims + tuple_size, data.size());
  shape = tuple_dims + inner_dims;
  block_size = inner_dims.product();
  if (shape.product() == 0) return;
  check(tuple_size > 0, "the last dimension of indices must be positive; got shape ", indices.dims);
  const Dims strides = compute_dense_strides(data);
  const int64_t tuples_per_batch = tuple_dims.slice(batch_dims, tuple_dims.size()).product();
  const Tensor dense_indices = to_dense(cast(indices, DType::i64));
  const int64_t* next_index = dense_indices.data<int64_t>();
  offsets.resize(tuple_dims.product());
  for (size_t position = 0; position < offsets.size(); ++position) {
    int64_t offset = batch_dims ? position / tuples_per_batch * strides[batch_dims - 1] : 0;
    for (int axis = batch_dims; axis < batch_dims + tuple_size; ++axis)
      offset += normalize_index(*next_index++, data[axis]) * strides[axis];
    offsets[position] = offset;
  }
}

KernelPtr make_gather(const Attributes& attributes) {
  return make_function_kernel(
      Layout::strided, Layout::dense, [axis_attribute = attributes.integer("axis", 0)](Call& call) {
        const Tensor &data = call.input(0), &indices = call.input(1);
        call.output() =
            gather_slices(data, normalize_axis(axis_attribute, data.rank()), indices.to_integers(), indices.dims);
      });
}

KernelPtr make_gather_elements(const Attributes& attributes) {
  return make_function_kernel(
      Layout::dense, Layout::dense, [axis_attribute = attributes.integer("axis", 0)](Call& call) {
        const Tensor& data = call.input(0);
        const ElementIndices indices(data.dims, call.input(1), axis_attribute);
        const Tensor& result = call.output() = Tensor::empty(data.dtype, call.input(1).dims);
        dispatch_element_size(data.dtype, [&](auto zero) {
          using T = decltype(zero);
          parallel_for(indices.rows(), result.size() * 2, [&](int64_t begin, int64_t end) {
            T *output = reinterpret_cast<T*>(result.bytes), *input = reinterpret_cast<T*>(data.bytes);
            for (int64_t row = begin; row < end; ++row)
              indices.visit_row(row, [=](int64_t position, int64_t offset) { output[position] = input[offset]; });
          });
        });
      });
}

KernelPtr make_gather_nd(const Attributes& attributes) {
  return make_function_kernel(Layout::dense, Layout::dense,
                              [batch_dims = attributes.integer("batch_dims", 0)](Call& call) {
                                const TupleIndices indices(call.input(0).dims, call.input(1), batch_dims);
                                call.output() = Tensor::empty(call.input(0).dtype, indices.shape);
                                copy_blocks(call.output(), call.input(0), indices.offsets, indices.block_size);
                              });
}

static const KernelFactory factories[] = {
    {"gather", make_gather}, {"gather_elements", make_gather_elements}, {"gather_nd", make_gather_nd}};

}  // namespace opweld
