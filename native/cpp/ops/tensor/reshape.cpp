#include "ops/tensor/reshape.h"

#include "runtime/copy.h"

namespace opweld {
namespace {

unsigned make_axis_mask(const Tensor& axes, int rank) {
  unsigned mask = 0;
  for (int64_t axis : axes.to_dims()) mask |= 1u << normalize_axis(axis, rank);
  return mask;
}

Dims squeeze_dims(const Dims& source, const Tensor& axes) {
  const unsigned axis_mask = axes ? make_axis_mask(axes, source.size()) : 0;
  Dims result;
  for (int axis = 0; axis < source.size(); ++axis) {
    const bool is_squeezed = axis_mask ? axis_mask >> axis & 1 : source[axis] == 1;
    check(!is_squeezed || source[axis] == 1, "cannot squeeze axis ", axis, " of shape ", source,
          "; its size must be 1");
    if (!is_squeezed) result.push_back(source[axis]);
  }
  return result;
}

Dims unsqueeze_dims(const Dims& source, const Tensor& axes) {
  Dims result = Dims::filled(source.size() + axes.to_dims().size(), 1);
  const unsigned axis_mask = make_axis_mask(axes, result.size());
  check(__builtin_popcount(axis_mask) == axes.size(), "axes must be unique; got ", axes.to_dims());
  for (int axis = 0, next = 0; axis < result.size(); ++axis)
    if (!(axis_mask >> axis & 1)) result[axis] = source[next++];
  return result;
}

Dims flatten_dims(const Dims& source, int64_t axis) {
  const int split = axis == source.size() ? axis : normalize_axis(axis, source.size());
  return {source.slice(0, split).product(), source.slice(split, source.size()).product()};
}

class ThenReshape : public Kernel {
 public:
  explicit ThenReshape(const Attributes& attributes)
      : kernel_(attributes["kernel"].kernel()), target_(attributes["target"].dims()) {}

  Layout accepts(int) const override { return Layout::any; }
  std::string variant() const override { return kernel_->variant(); }
  const WeightPrefetcher* get_weight_prefetcher() const override { return kernel_->get_weight_prefetcher(); }

  void run(Call& call) const override {
    invoke_kernel(*kernel_, call);
    call.output() = reshape_tensor(call.output(), reshape_dims(call.output().dims, target_));
  }

 private:
  KernelPtr kernel_;
  Dims target_;
};

}  // namespace

Dims reshape_dims(const Dims& source, Dims target, bool allow_zero) {
  const Dims requested = target;
  int inferred_axis = -1;
  for (int axis = 0; axis < target.size(); ++axis) {
    if (target[axis] == 0 && !allow_zero) {
      check(axis < source.size(), "cannot reshape ", source, " to ", requested, ": the input has no axis ", axis,
            " for 0 to copy");
      target[axis] = source[axis];
    } else if (target[axis] == -1 && inferred_axis < 0) {
      inferred_axis = axis;
      target[axis] = 1;
    }
  }
  if (inferred_axis >= 0) {
    int64_t size = source.product(), known_size = target.product();
    if (known_size == 0) {
      // For an empty tensor, -1 is inferred from the axes that a 0 does not copy.
      check(!allow_zero, "with allowzero=1, shape must not contain both 0 and -1; got ", requested);
      size = known_size = 1;
      for (int axis = 0; axis < source.size(); ++axis)
        size *= axis < requested.size() && requested[axis] == 0 ? 1 : source[axis];
      for (int axis = 0; axis < target.size(); ++axis) known_size *= requested[axis] == 0 ? 1 : target[axis];
    }
    target[inferred_axis] = size / known_size;
  }
  check(target.product() == source.product(), "cannot reshape ", source, " to ", requested,
        ": the element counts differ");
  return target;
}

std::function<Dims(const Call&)> make_shape_inference(const Attributes& attributes) {
  const std::string& op = attributes["op"].text();
  const int64_t axis = attributes.integer("axis", 1), allow_zero = attributes.integer("allowzero", 0);
  if (op == "Squeeze") return [](const Call& call) { return squeeze_dims(call.input(0).dims, call.optional(1)); };
  if (op == "Unsqueeze") return [](const Call& call) { return unsqueeze_dims(call.input(0).dims, call.input(1)); };
  if (op == "Flatten") return [=](const Call& call) { return flatten_dims(call.input(0).dims, axis); };
  return [=](const Call& call) { return reshape_dims(call.input(0).dims, call.input(1).to_dims(), allow_zero); };
}

KernelPtr make_reshape(const Attributes& attributes) {
  return make_function_kernel(Layout::strided, Layout::dense, [dims = make_shape_inference(attributes)](Call& call) {
    call.output() = reshape_tensor(call.input(0), dims(call));
  });
}

KernelPtr make_then_reshape(const Attributes& attributes) { return std::make_shared<ThenReshape>(attributes); }

static const KernelFactory factories[] = {{"reshape", make_reshape}, {"then_reshape", make_then_reshape}};

}  // namespace opweld
