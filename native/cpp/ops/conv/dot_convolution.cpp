#include "ops/conv/dot_convolution.h"

#include <cstring>

#include "runtime/copy.h"

namespace opweld {
namespace {

// The padding at one end of an axis is contiguous for each index of the outer axes.
void fill_padding(const Tensor& image, const WindowGeometry& geometry, const std::vector<int32_t>& zero_points) {
  const Dims strides = compute_dense_strides(image.dims);
  const auto fill = [&](int64_t offset, int64_t count) {
    if (count == 0) return;
    const int32_t zero = zero_points[zero_points.size() > 1 ? offset / strides[0] : 0];
    if (get_element_size(image.dtype) == 1)
      std::memset(image.bytes + offset, zero, count);
    else
      std::fill_n(reinterpret_cast<int16_t*>(image.bytes) + offset, count, zero);
  };
  for (int axis = 0; axis < geometry.input.size(); ++axis) {
    const int64_t stride = strides[axis + 1], outer_stride = strides[axis];
    for (int64_t offset = 0, end = image.size(); offset < end; offset += outer_stride) {
      fill(offset, geometry.pad_begin[axis] * stride);
      fill(offset + outer_stride - geometry.pad_end[axis] * stride, geometry.pad_end[axis] * stride);
    }
  }
}

}  // namespace

MatmulArgs DotConvolution::Input::make_matmul_args() const {
  MatmulArgs args{static_cast<int64_t>(indirection.row_offsets.size()), image.bytes};
  args.row_offsets = indirection.row_offsets.data();
  args.k_offsets = indirection.k_offsets.data();
  return args;
}

DotConvolution::DotConvolution(const Attributes& attributes)
    : window_(attributes), shape_(attributes["weights"].tensor().dims), groups_(attributes.integer("group", 1)) {
  check(shape_.size() > 2 && shape_.product() > 0 && groups_ > 0 && shape_[0] % groups_ == 0,
        "expected non-empty weights of rank 3 or more whose first dimension is divisible by group=", groups_,
        "; got the shape ", shape_);
  kernel_ = shape_.slice(2, shape_.size());
  const Dims dilations = attributes.dims("dilations");
  merge_row_taps_ = groups_ == 1 && (dilations.empty() || dilations.back() == 1);
  segment_size_ = shape_[1] * (merge_row_taps_ ? kernel_.back() : 1);
}

Tensor DotConvolution::arrange_weights(const Tensor& weights) const {
  const Dims grouped{groups_, shape_[0] / groups_, weights.size() / shape_[0] / segment_size_, segment_size_};
  return reshape_tensor(weights.transposed(get_channels_last_order(weights.rank())), grouped).transposed({0, 2, 3, 1});
}

Dims DotConvolution::get_output_shape(const Dims& x) const {
  const WindowGeometry geometry = window_.get_conv_geometry(x, kernel_);
  check(x[1] == groups_ * shape_[1], "the input has ", x[1], " channels, not ", groups_ * shape_[1]);
  return Dims{x[0], shape_[0]} + geometry.output;
}

DotConvolution::Input DotConvolution::prepare_input(const Tensor& x, DType type,
                                                    const std::vector<int32_t>& zero_points,
                                                    Callback<const Tensor&, const Tensor&> copy) const {
  const WindowGeometry geometry = window_.get_conv_geometry(x.dims, kernel_);
  const Tensor source = x.transposed(get_channels_last_order(x.rank()));
  const int axes = kernel_.size(), size = get_element_size(type);
  Dims shape = source.dims;
  for (int axis = 0; axis < axes; ++axis) shape[axis + 1] += geometry.pad_begin[axis] + geometry.pad_end[axis];

  Tensor image = source;
  if (shape != source.dims || x.dtype != type || segment_size_ * size % 4 || !source.is_dense()) {
    image = reshape_tensor(Tensor::empty(type, {shape.product() + 3}).sliced(0, 0, shape.product()), shape);
    Tensor inner = image;
    for (int axis = 0; axis < axes; ++axis)
      inner = inner.sliced(axis + 1, geometry.pad_begin[axis], geometry.input[axis]);
    copy(inner, source);
    fill_padding(image, geometry, zero_points);
  }
  const Dims strides = compute_dense_strides(shape);
  Dims pixel_strides{strides[0] * size}, tap_strides;
  for (int axis = 0; axis < axes; ++axis) {
    pixel_strides.push_back(strides[axis + 1] * size * geometry.strides[axis]);
    tap_strides.push_back(strides[axis + 1] * size * geometry.dilations[axis]);
  }
  return {image, IndirectionBuffer({kernel_.slice(0, axes - merge_row_taps_), tap_strides},
                                   {Dims{shape[0]} + geometry.output, pixel_strides})};
}

}  // namespace opweld
