#include "ops/tensor/views.h"

namespace opweld {
namespace {

Tensor slice_axis(const Tensor& tensor, int axis, int64_t start, int64_t end, int64_t step) {
  check(step != 0, "steps must not be 0; got 0 for axis ", axis);
  const int64_t size = tensor.dims[axis];
  if (size == 0) return tensor;
  // Exporters use the maximum integer for an open end, even with a negative step.
  if (step < 0 && (end == INT32_MAX || end == INT64_MAX)) end = -size - 1;
  step = std::clamp(step, -size, size);
  const int64_t last = step > 0 ? size : size - 1;
  start = std::clamp<int64_t>(start < 0 ? start + size : start, 0, last);
  end = std::clamp<int64_t>(end < 0 ? end + size : end, step > 0 ? 0 : -1, last);
  const int64_t distance = std::max<int64_t>(step > 0 ? end - start : start - end, 0);
  return tensor.sliced(axis, start, divide_up(distance, std::abs(step)), step);
}

}  // namespace

KernelPtr make_transpose(const Attributes& attributes) {
  return make_function_kernel(Layout::strided, Layout::dense, [perm = attributes.dims("perm")](Call& call) {
    Dims reversed = make_identity_order(call.input(0).rank());
    std::reverse(reversed.begin(), reversed.end());
    call.output() = call.input(0).transposed(perm.empty() ? reversed : perm);
  });
}

KernelPtr make_slice(const Attributes&) {
  return make_function_kernel(Layout::strided, Layout::dense, [](Call& call) {
    Tensor view = call.input(0);
    const Dims starts = call.input(1).to_dims(), ends = call.input(2).to_dims();
    const int count = starts.size();
    const Dims axes = call.has(3) ? call.input(3).to_dims() : make_identity_order(count);
    const Dims steps = call.has(4) ? call.input(4).to_dims() : Dims::filled(count, 1);
    check(ends.size() == count && axes.size() == count && steps.size() == count,
          "starts, ends, axes and steps must have equal lengths; got ", starts, ", ", ends, ", ", axes, " and ", steps);
    for (int index = 0; index < count; ++index)
      view = slice_axis(view, normalize_axis(axes[index], view.rank()), starts[index], ends[index], steps[index]);
    call.output() = std::move(view);
  });
}

KernelPtr make_split(const Attributes& attributes) {
  return make_function_kernel(
      Layout::strided, Layout::dense, [axis_attribute = attributes.integer("axis", 0)](Call& call) {
        const Tensor& input = call.input(0);
        const int axis = normalize_axis(axis_attribute, input.rank());
        const int64_t size = input.dims[axis], count = call.outputs.size();
        const std::vector<int64_t> sizes = call.has(1) ? call.input(1).to_integers() : std::vector<int64_t>();
        check(sizes.empty() || sizes.size() == call.outputs.size(), "split must have one element for each of ", count,
              " outputs; got ", sizes.size());
        int64_t start = 0;
        for (int64_t part = 0; part < count; ++part) {
          const int64_t length = sizes.empty() ? std::min(divide_up(size, count), size - start) : sizes[part];
          check(length >= 0 && length <= size - start, "split must be non-negative and sum to ", size, "; got ", length,
                " at offset ", start);
          call.outputs[part] = input.sliced(axis, start, length);
          start += length;
        }
        check(start == size, "split must sum to ", size, "; got ", start);
      });
}

KernelPtr make_expand(const Attributes&) {
  return make_function_kernel(Layout::strided, Layout::dense, [](Call& call) {
    call.output() = call.input(0).broadcast_to(broadcast_shapes(call.input(0).dims, call.input(1).to_dims()));
  });
}

static const KernelFactory factories[] = {
    {"transpose", make_transpose}, {"slice", make_slice}, {"split", make_split}, {"expand", make_expand}};

}  // namespace opweld
