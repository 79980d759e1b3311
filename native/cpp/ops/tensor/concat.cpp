#include "ops/tensor/concat.h"

#include "runtime/copy.h"

namespace opweld {
namespace {

constexpr int64_t kMaxMemcpyElements = 16384;  // up to this size, setting up a tiled copy costs more than copying

Tensor concat_contiguous(const std::vector<Tensor>& inputs, DType dtype, const Dims& shape) {
  Tensor result = Tensor::empty(dtype, shape);
  char* output = result.bytes;
  for (const Tensor& input : inputs) {
    check(input.dtype == dtype || input.size() == 0, "the element types ", dtype, " and ", input.dtype, " differ");
    output = std::copy_n(input.bytes, input.size() * get_element_size(dtype), output);
  }
  return result;
}

}  // namespace

KernelPtr make_concat(const Attributes& attributes) {
  return make_function_kernel(
      Layout::strided, Layout::strided, [axis_attribute = attributes["axis"].integer()](Call& call) {
        const int axis = normalize_axis(axis_attribute, call.input(0).rank());
        const Tensor* largest = &call.input(0);
        for (const Tensor& input : call.inputs) {
          check(input.rank() == largest->rank(), "the shapes ", largest->dims, " and ", input.dims, " differ in rank");
          if (input.size() > largest->size() || (largest->dims[axis] == 0 && input.dims[axis] > 0)) largest = &input;
        }
        Dims shape = largest->dims;
        int64_t axis_size = 0;
        for (const Tensor& input : call.inputs) {
          shape[axis] = input.dims[axis];
          // An input that is empty along `axis` may have any other dimensions, like the initial value of a Loop
          // accumulator.
          check(shape[axis] == 0 || input.dims == shape, "the shapes ", largest->dims, " and ", input.dims,
                " must be equal except on axis ", axis);
          check(!__builtin_add_overflow(axis_size, shape[axis], &axis_size), "the output dimension on axis ", axis,
                " overflows int64");
        }
        shape[axis] = axis_size;
        const auto is_dense = [](const Tensor& input) { return input.is_dense(); };
        if (shape.slice(0, axis).product() == 1 && shape.product() <= kMaxMemcpyElements &&
            std::all_of(call.inputs.begin(), call.inputs.end(), is_dense)) {
          call.output() = concat_contiguous(call.inputs, largest->dtype, shape);
          return;
        }
        // Uses the memory order of the largest input, which preserves channels-last.
        const Tensor result = Tensor::allocate_in_order(largest->dtype, shape, largest->memory_order());
        int64_t start = 0;
        for (const Tensor& input : call.inputs) {
          if (input.dims[axis] > 0) copy_into(result.sliced(axis, start, input.dims[axis]), input);
          start += input.dims[axis];
        }
        call.output() = result;
      });
}

KernelPtr make_tile(const Attributes&) {
  return make_function_kernel(Layout::strided, Layout::dense, [](Call& call) {
    const Tensor& input = call.input(0);
    const Dims repeats = call.input(1).to_dims();
    check(repeats.size() == input.rank(), "repeats must have one element per axis of shape ", input.dims, "; got ",
          repeats);
    Tensor repeated = input;
    repeated.dims = repeated.strides = {};
    Dims shape;
    for (int axis = 0; axis < input.rank(); ++axis) {
      shape.push_back(Dims{repeats[axis], input.dims[axis]}.product());
      if (repeats[axis] != 1) {
        repeated.dims.push_back(repeats[axis]);
        repeated.strides.push_back(0);
      }
      if (input.dims[axis] != 1) {
        repeated.dims.push_back(input.dims[axis]);
        repeated.strides.push_back(input.strides[axis]);
      }
    }
    call.output() = reshape_tensor(repeated, shape);
  });
}

static const KernelFactory factories[] = {{"concat", make_concat}, {"tile", make_tile}};

}  // namespace opweld
