// Rotary position embeddings. opweld_native.attention describes the inputs and attributes.
#include "ukernels/rotary.h"

#include "runtime/copy.h"
#include "runtime/kernel.h"

namespace opweld {
namespace {

// An operand as [a, b, c, size], with a stride of 0 where it is broadcast.
struct RotaryOperand {
  Tensor copy;  // if the last axis had to be made dense
  const float* data;
  int64_t strides[3] = {};

  RotaryOperand(const Tensor& input, const Dims& shape, int64_t size) {
    const bool is_dense = input.rank() > 0 && input.dims.back() == size && input.strides.back() == 1;
    if (!is_dense) copy = to_dense(input.broadcast_to(broadcast_shapes(input.dims, {size})));
    const Tensor& tensor = is_dense ? input : copy;
    check(tensor.rank() <= 4 && tensor.dims.back() == size,
          "x, cos and sin must have a rank of at most 4 and a last axis of size ", size, "; got shape ", input.dims);
    data = tensor.data<float>();
    for (int axis = 0, axis_offset = 4 - tensor.rank(); axis < tensor.rank() - 1; ++axis) {
      const int64_t axis_size = tensor.dims[axis];
      check(axis_size == 1 || axis_size == shape[axis_offset + axis],
            "the leading axes of cos and sin must broadcast to those of ", shape, "; got shape ", input.dims);
      strides[axis_offset + axis] = axis_size == 1 ? 0 : tensor.strides[axis];
    }
  }
};

KernelPtr make_rotate(const Attributes& attributes) {
  const simd::Rotation config{0, attributes["pairs"].integer(), attributes.integer("interleaved", 0) != 0,
                              attributes.integer("per_pair", 0) != 0};
  return make_function_kernel(Layout::strided, Layout::strided, [config](Call& call) {
    const Tensor& input = call.input(0);
    simd::Rotation rotation = config;
    rotation.head_size = input.dim(-1);
    check(input.rank() <= 4 && rotation.pair_count >= 0 && rotation.pair_count <= rotation.head_size / 2,
          "x must have a rank of at most 4 and a last axis of at least 2 * pairs; got shape ", input.dims,
          " and pairs=", rotation.pair_count);
    const Dims shape = input.rank() == 4 ? input.dims : Dims::filled(4 - input.rank(), 1) + input.dims;
    const int64_t table_width = rotation.pair_count * (rotation.per_pair ? 1 : 2);
    const RotaryOperand x(input, shape, rotation.head_size), cos(call.input(1), shape, table_width),
        sin(call.input(2), shape, table_width);
    // Reads x in memory order, which is usually token-major.
    const int inner_axis = x.strides[1] < x.strides[2] || shape[2] == 1 ? 1 : 2, outer_axis = 3 - inner_axis;
    const Tensor& output = call.output() = Tensor::empty(DType::f32, input.dims);
    const int64_t strides[] = {shape[1] * shape[2] * shape[3], shape[2] * shape[3], shape[3]};
    const auto rotate_heads = OPWELD_SIMD(rotate_heads);
    const int64_t inner_size = shape[inner_axis], outer_size = shape[outer_axis];
    parallel_for(
        output.size() ? shape[0] * outer_size * inner_size : 0, output.size(), [&](int64_t begin, int64_t end) {
          while (begin < end) {
            const int64_t batch_index = begin / inner_size / outer_size, outer_index = begin / inner_size % outer_size;
            const int64_t inner_index = begin % inner_size, row_count = std::min(inner_size - inner_index, end - begin);
            const auto get_row = [&](auto* data, const int64_t* row_strides) {
              return data + batch_index * row_strides[0] + outer_index * row_strides[outer_axis] +
                     inner_index * row_strides[inner_axis];
            };
            rotate_heads(rotation, row_count, get_row(output.data<float>(), strides), strides[inner_axis],
                         get_row(x.data, x.strides), x.strides[inner_axis], get_row(cos.data, cos.strides),
                         cos.strides[inner_axis], get_row(sin.data, sin.strides), sin.strides[inner_axis]);
            begin += row_count;
          }
        });
  });
}

const KernelFactory factory("rotate", make_rotate);

}  // namespace
}  // namespace opweld
