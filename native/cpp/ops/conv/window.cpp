#include "ops/conv/window.h"

#include "runtime/copy.h"

namespace opweld {
namespace {

// Prevents overflow in arithmetic on sizes.
constexpr int64_t kMaxAttributeValue = int64_t{1} << 30;

Dims get_per_axis(const Dims& values, int count, int64_t min_value, const char* name) {
  check(values.empty() || values.size() == count, "expected ", count, " ", name, ", and got ", values);
  for (int64_t item : values)
    check(item >= min_value && item <= kMaxAttributeValue, "expected ", name, " in [", min_value, ", ",
          kMaxAttributeValue, "]; got ", values);
  return values.empty() ? Dims::filled(count, min_value) : values;
}

}  // namespace

Window::Window(const Attributes& attributes)
    : strides_(attributes.dims("strides")),
      dilations_(attributes.dims("dilations")),
      output_padding_(attributes.dims("output_padding")),
      output_shape_(attributes.dims("output_shape")) {
  const std::string mode = attributes.has("auto_pad") ? attributes["auto_pad"].text() : "";
  const bool has_pads = mode.empty() || mode == "NOTSET";
  check(has_pads || mode == "VALID" || mode == "SAME_UPPER" || mode == "SAME_LOWER",
        "expected auto_pad to be NOTSET, VALID, SAME_UPPER or SAME_LOWER; got '", mode, "'");
  padding_ = mode == "SAME_UPPER"   ? Padding::same_upper
             : mode == "SAME_LOWER" ? Padding::same_lower
                                    : Padding::explicit_pads;
  if (has_pads) pads_ = attributes.dims("pads");
  ceil_mode_ = attributes.integer("ceil_mode", 0);
}

WindowGeometry Window::init_geometry(const Dims& shape, const Dims& kernel) const {
  const int count = kernel.size();
  check(count > 0 && shape.size() == count + 2,
        "expected a non-empty kernel_shape and an input with 2 more axes; got kernel_shape ", kernel, " and the shape ",
        shape);
  const Dims pads = get_per_axis(pads_, 2 * count, 0, "pads");
  return {shape.slice(2, shape.size()),
          Dims::filled(count, 0),
          get_per_axis(kernel, count, 1, "window sizes"),
          get_per_axis(strides_, count, 1, "strides"),
          get_per_axis(dilations_, count, 1, "dilations"),
          pads.slice(0, count),
          pads.slice(count, 2 * count)};
}

void Window::split_padding(WindowGeometry& geometry, int axis, int64_t total) const {
  const int64_t half = std::max<int64_t>(total, 0) / 2;
  geometry.pad_begin[axis] = padding_ == Padding::same_upper || total < 0 ? half : total - half;
  geometry.pad_end[axis] = total - geometry.pad_begin[axis];
}

WindowGeometry Window::get_conv_geometry(const Dims& shape, const Dims& kernel) const {
  const WindowGeometry geometry = get_pool_geometry(shape, kernel), initial = init_geometry(shape, kernel);
  for (int axis = 0; padding_ == Padding::explicit_pads && axis < kernel.size(); ++axis)
    check(initial.input[axis] + initial.pad_begin[axis] + initial.pad_end[axis] >= initial.get_dilated_size(axis),
          "the window ", kernel, " is larger than the padded input of shape ", shape);
  return geometry;
}

WindowGeometry Window::get_pool_geometry(const Dims& shape, const Dims& kernel) const {
  WindowGeometry geometry = init_geometry(shape, kernel);
  for (int axis = 0; axis < kernel.size(); ++axis) {
    const int64_t size = geometry.input[axis], stride = geometry.strides[axis], span = geometry.get_dilated_size(axis);
    int64_t& output = geometry.output[axis];
    if (padding_ != Padding::explicit_pads) {
      output = divide_up(size, stride);
      split_padding(geometry, axis, std::max<int64_t>((output - 1) * stride + span - size, 0));
      continue;
    }
    const int64_t slack = size + geometry.pad_begin[axis] + geometry.pad_end[axis] - span;
    output = (ceil_mode_ && slack > 0 ? divide_up(slack, stride) : slack / stride) + 1;
    check(output >= 0, "the window ", kernel, " is larger than the padded input of shape ", shape);
    if (slack < 0 && !ceil_mode_) geometry.pad_end[axis] -= slack;
    // No window starts in the padding at the end.
    if (ceil_mode_ && output > 0 && (output - 1) * stride >= size + geometry.pad_begin[axis]) --output;
  }
  return geometry;
}

WindowGeometry Window::get_transposed_geometry(const Dims& shape, const Dims& kernel) const {
  WindowGeometry geometry = init_geometry(shape, kernel);
  const int count = kernel.size();
  const Dims output_padding = get_per_axis(output_padding_, count, 0, "output paddings");
  const Dims output_shape = get_per_axis(
      output_shape_.size() == count + 2 ? output_shape_.slice(2, count + 2) : output_shape_, count, 1, "output sizes");
  for (int axis = 0; axis < count; ++axis) {
    const int64_t size = geometry.input[axis], stride = geometry.strides[axis];
    const int64_t full_size =
        Dims{size, stride}.product() - stride + geometry.get_dilated_size(axis) + output_padding[axis];
    if (!output_shape_.empty())
      split_padding(geometry, axis, full_size - output_shape[axis]);
    else if (padding_ != Padding::explicit_pads)
      split_padding(geometry, axis, std::max<int64_t>(full_size - size * stride, 0));
    geometry.output[axis] = full_size - geometry.pad_begin[axis] - geometry.pad_end[axis];
    geometry.pad_end[axis] -= output_padding[axis];
    check(size > 0 && geometry.output[axis] > 0, "expected positive input and output sizes along axis ", axis + 2,
          "; the shape ", shape, " and the padding give an output size of ", geometry.output[axis]);
  }
  return geometry;
}

bool Window::has_no_strides_or_pads() const {
  return std::count(strides_.begin(), strides_.end(), 1) == strides_.size() &&
         std::count(pads_.begin(), pads_.end(), 0) == pads_.size();
}

Dims get_channels_last_order(int rank) {
  check(rank >= 2, "expected a tensor with a batch and channels, and got one of rank ", rank);
  return Dims{0} + make_identity_order(rank).slice(2, rank) + Dims{1};
}

Tensor allocate_channels_last(DType dtype, const Dims& shape) {
  return Tensor::allocate_in_order(dtype, shape, get_channels_last_order(shape.size()));
}

Tensor to_channels_last(const Tensor& tensor) {
  if (!tensor.blocked && tensor.transposed(get_channels_last_order(tensor.rank())).is_dense()) return tensor;
  Tensor copy = allocate_channels_last(tensor.dtype, tensor.dims);
  copy_into(copy, tensor);
  return copy;
}

}  // namespace opweld
