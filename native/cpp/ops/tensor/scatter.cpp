#include "ops/tensor/scatter.h"

#include <cstring>

#include "ops/tensor/gather.h"
#include "ops/tensor/reduce.h"
#include "ops/tensor/scalar_ops.h"
#include "runtime/copy.h"

namespace opweld {
namespace {

// Returns `input` if its memory can be overwritten, and otherwise a dense copy.
Tensor make_writable(const Tensor& input) { return input.is_reusable() ? input : copy_to_dense(input); }

// Calls scatter(output data, updates data, combine) on one thread, because indices may repeat.
template <class Scatter>
void dispatch_reduction(const std::string& reduction, Call& call, const Dims& shape, Scatter scatter) {
  const Tensor& updates = call.input(2);
  check(updates.dims == shape, "updates must have shape ", shape, "; got ", updates.dims);
  check(updates.dtype == call.input(0).dtype, "the element types ", call.input(0).dtype, " and ", updates.dtype,
        " differ");
  const Tensor& result = call.output() = make_writable(call.input(0));
  if (reduction == "none")
    return dispatch_element_size(result.dtype, [&](auto zero) {
      using T = decltype(zero);
      scatter(reinterpret_cast<T*>(result.bytes), reinterpret_cast<const T*>(updates.bytes), [](T, T y) { return y; });
    });
  dispatch_type<float, double, int64_t, int32_t>(result.dtype, [&](auto zero) {
    using T = decltype(zero);
    const auto run = [&](auto combine) { scatter(result.data<T>(), updates.data<T>(), combine); };
    if (reduction == "add") return run([](T x, T y) { return x + y; });
    if (reduction == "mul") return run([](T x, T y) { return x * y; });
    if (reduction == "max") return run([](T x, T y) { return maximum(x, y); });
    check(reduction == "min", "reduction must be none, add, mul, max or min; got '", reduction, "'");
    run([](T x, T y) { return minimum(x, y); });
  });
}

}  // namespace

KernelPtr make_scatter_elements(const Attributes& attributes) {
  const std::string reduction = attributes["reduction"].text();
  return make_function_kernel(
      Layout::dense, Layout::dense, [=, axis_attribute = attributes.integer("axis", 0)](Call& call) {
        const ElementIndices indices(call.input(0).dims, call.input(1), axis_attribute);
        dispatch_reduction(reduction, call, call.input(1).dims, [&](auto* output, const auto* source, auto combine) {
          for (int64_t row = 0, rows = indices.rows(); row < rows; ++row)
            indices.visit_row(row, [=](int64_t position, int64_t offset) {
              output[offset] = combine(output[offset], source[position]);
            });
        });
      });
}

KernelPtr make_scatter_nd(const Attributes& attributes) {
  return make_function_kernel(Layout::dense, Layout::dense, [reduction = attributes["reduction"].text()](Call& call) {
    const TupleIndices indices(call.input(0).dims, call.input(1), 0);
    dispatch_reduction(reduction, call, indices.shape, [&](auto* output, const auto* source, auto combine) {
      const int64_t block_size = indices.block_size;
      for (const int64_t offset : indices.offsets) {
        for (int64_t column = 0; column < block_size; ++column)
          output[offset + column] = combine(output[offset + column], source[column]);
        source += block_size;
      }
    });
  });
}

KernelPtr make_one_hot(const Attributes& attributes) {
  return make_function_kernel(
      Layout::dense, Layout::dense, [axis_attribute = attributes.integer("axis", -1)](Call& call) {
        const Tensor indices = to_dense(cast(call.input(0), DType::i64));
        check(call.input(1).size() == 1 && call.input(2).size() == 2,
              "depth must have 1 element and values 2; got shapes ", call.input(1).dims, " and ", call.input(2).dims);
        const Tensor values = reshape_tensor(call.input(2), {2});
        const int64_t depth = *cast(call.input(1), DType::i64).data<int64_t>();
        const int axis = normalize_axis(axis_attribute, indices.rank() + 1);
        const Dims dims = indices.dims.slice(0, axis) + Dims{depth} + indices.dims.slice(axis, indices.rank());
        const Tensor& result = call.output() = Tensor::empty(values.dtype, dims);
        if (result.size() == 0) return;
        copy_into(result, values.sliced(0, 0, 1));
        const AxisSplit shape(dims, axis);
        dispatch_element_size(values.dtype, [&](auto zero) {
          using T = decltype(zero);
          const T on_value = reinterpret_cast<const T*>(values.bytes)[1];
          T* output = reinterpret_cast<T*>(result.bytes);
          const int64_t* index = indices.data<int64_t>();
          for (int64_t outer_index = 0; outer_index < shape.outer; ++outer_index, output += depth * shape.inner)
            for (int64_t column = 0; column < shape.inner; ++column, ++index)
              if (*index >= -depth && *index < depth)
                output[normalize_index(*index, depth) * shape.inner + column] = on_value;
        });
      });
}

KernelPtr make_trilu(const Attributes& attributes) {
  return make_function_kernel(
      Layout::dense, Layout::dense, [is_upper = attributes.integer("upper", 1) != 0](Call& call) {
        const Tensor& input = call.input(0);
        const int64_t rows = input.dim(-2), columns = input.dim(-1), element_size = get_element_size(input.dtype);
        check(!call.has(1) || call.input(1).size() == 1, "k must have 1 element; got shape ", call.optional(1).dims);
        const int64_t diagonal = call.has(1) ? std::clamp(call.input(1).to_integers()[0], -rows, columns) : 0;
        const Tensor& result = call.output() = input.is_reusable() ? input : Tensor::empty(input.dtype, input.dims);
        parallel_for(columns ? input.size() / columns : 0, input.size(), [&](int64_t begin, int64_t end) {
          for (int64_t row = begin; row < end; ++row) {
            const int64_t size = columns * element_size, start = row * size;
            const int64_t split_offset =
                std::clamp<int64_t>(row % rows + diagonal + !is_upper, 0, columns) * element_size;
            const int64_t copy_offset = start + (is_upper ? split_offset : 0),
                          copy_size = is_upper ? size - split_offset : split_offset;
            if (result.bytes != input.bytes)
              std::memcpy(result.bytes + copy_offset, input.bytes + copy_offset, copy_size);
            std::memset(result.bytes + start + (is_upper ? 0 : split_offset), 0, size - copy_size);
          }
        });
      });
}

static const KernelFactory factories[] = {{"scatter_elements", make_scatter_elements},
                                          {"scatter_nd", make_scatter_nd},
                                          {"one_hot", make_one_hot},
                                          {"trilu", make_trilu}};

}  // namespace opweld
