#include "ops/norm/softmax.h"

#include "ops/tensor/reduce.h"
#include "runtime/copy.h"
#include "ukernels/folds.h"
#include "ukernels/rows.h"

namespace opweld {
namespace {

constexpr int64_t kMaxShortRowSize = 8;     // shorter rows underfill a vector, and are transposed to columns
constexpr int64_t kMinColumnCount = 8;      // fewer columns underfill a vector
constexpr int64_t kMaxColumnLength = 1024;  // longer columns need pairwise summation

// Returns the memory order, unless that would underfill the vectors.
Dims choose_axis_order(const Tensor& input, int axis) {
  Dims order = input.memory_order();
  int64_t* position = std::find(order.begin(), order.end(), axis);
  const AxisSplit shape(input.dims.permuted(order), position - order.begin());
  if (shape.inner >= kMinColumnCount && shape.length <= kMaxColumnLength) return order;
  if (shape.length <= kMaxShortRowSize && shape.outer >= 4 * kMinColumnCount)
    std::rotate(order.begin(), position, position + 1);
  else
    std::rotate(position, position + 1, order.end());
  return order;
}

}  // namespace

KernelPtr make_softmax(const Attributes& attributes) {
  const bool is_log = attributes["op"].text() == "LogSoftmax";
  return make_function_kernel(
      Layout::strided, Layout::dense, [=, axis_attribute = attributes.integer("axis", -1)](Call& call) {
        const int axis = normalize_axis(axis_attribute, call.input(0).rank());
        const Dims order = choose_axis_order(call.input(0), axis);
        Dims inverse = order;
        for (int position = 0; position < order.size(); ++position) inverse[order[position]] = position;
        const Tensor source = to_dense(std::exchange(call.inputs[0], {}).transposed(order));
        const Tensor result = source.is_reusable() ? source : Tensor::empty(DType::f32, source.dims);
        const AxisSplit shape(source.dims, inverse[axis]);
        const float* input = source.data<float>();
        float* output = result.data<float>();
        if (shape.inner == 1)
          parallel_for(shape.length ? shape.outer : 0, source.size() * 4, [&](int64_t begin, int64_t end) {
            for (int64_t row = begin; row < end; ++row)
              OPWELD_SIMD(compute_row_softmax)(output + row * shape.length, input + row * shape.length, shape.length,
                                               is_log);
          });
        else if (source.size() > 0)
          shape.for_each_column_tile(4, [&](int64_t outer_index, int64_t first, int64_t columns) {
            const int64_t start = outer_index * shape.length * shape.inner + first;
            OPWELD_SIMD(compute_column_softmax)(output + start, input + start, shape.length, shape.inner, columns,
                                                is_log);
          });
        call.output() = result.transposed(inverse);
      });
}

static const KernelFactory factory("softmax", make_softmax);

}  // namespace opweld
