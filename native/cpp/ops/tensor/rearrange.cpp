// A chain of Reshapes and Transposes, with at most one copy if their dimensions have a common factorization.
#include "ops/conv/window.h"
#include "ops/tensor/reshape.h"
#include "runtime/copy.h"

namespace opweld {
namespace {

// A tensor of `shape` whose elements are those of `view` in row-major order. So a Reshape only changes the shape.
struct LazyView {
  Tensor view;
  Dims shape;

  void permute_axes(const Dims& order) {
    const Dims permuted = shape.permuted(order);
    Dims factors, starts, factor_order;
    if (const std::optional<Tensor> reshaped = view.try_reshape(shape);
        reshaped || !find_common_factors(factors, starts)) {
      view = (reshaped ? *reshaped : reshape_tensor(view, shape)).transposed(order);
    } else {
      for (const int64_t axis : order)
        for (int64_t factor = starts[axis]; factor < starts[axis + 1]; ++factor) factor_order.push_back(factor);
      view = reshape_tensor(view, factors).transposed(factor_order);
    }
    shape = permuted;
  }

  // Factorizes the dimensions of both `view` and `shape`. starts[axis] is the first factor of shape[axis].
  bool find_common_factors(Dims& factors, Dims& starts) const {
    if (view.size() == 0 || view.rank() + shape.size() > Dims::kMaxRank) return false;
    int64_t view_remainder = 1;
    starts.push_back(0);
    for (int axis = 0, view_axis = 0; axis < shape.size(); ++axis) {
      for (int64_t shape_remainder = shape[axis]; shape_remainder > 1;) {
        while (view_remainder == 1) view_remainder = view.dims[view_axis++];
        const auto [factor, larger] = std::minmax({view_remainder, shape_remainder});
        if (larger % factor) return false;
        factors.push_back(factor);
        view_remainder /= factor;
        shape_remainder /= factor;
      }
      starts.push_back(factors.size());
    }
    return true;
  }
};

// Returns channels-last if the channels are contiguous in the view. Otherwise a row-major copy is faster.
Tensor materialize_for_convolution(const LazyView& x) {
  LazyView permuted = x;
  permuted.permute_axes(get_channels_last_order(x.shape.size()));
  int axis = permuted.view.rank() - 1;
  while (axis > 0 && permuted.view.dims[axis] == 1) --axis;
  if (axis < 0 || permuted.view.strides[axis] != 1) return reshape_tensor(x.view, x.shape);
  const int last = x.shape.size() - 1;
  return reshape_tensor(permuted.view, permuted.shape)
      .transposed(Dims{0, last} + make_identity_order(last).slice(1, last));
}

// steps: for each, a Transpose's order as a list, or a Reshape's allowzero. for_convolution: asks for channels-last.
// Inputs: x, then each Reshape's target.
KernelPtr make_rearrange(const Attributes& attributes) {
  const bool prefers_channels_last = attributes.integer("for_convolution", 0);
  return make_function_kernel(
      Layout::strided, Layout::dense, [prefers_channels_last, steps = attributes["steps"].list()](Call& call) {
        LazyView x{call.input(0), call.input(0).dims};
        size_t input_index = 1;
        for (const Attribute& step : steps)
          if (std::holds_alternative<int64_t>(step.value))
            x.shape = reshape_dims(x.shape, call.input(input_index++).to_dims(), step.integer());
          else
            x.permute_axes(step.dims());
        call.output() = prefers_channels_last && x.shape.size() > 2 ? materialize_for_convolution(x)
                                                                    : reshape_tensor(x.view, x.shape);
      });
}

const KernelFactory factory("rearrange", make_rearrange);

}  // namespace
}  // namespace opweld
