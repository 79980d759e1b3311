#include "ops/tensor/resampling.h"

#include <cmath>

namespace opweld {
namespace {

// NaN, which `roi` can produce, maps to 0.
int64_t clamp_index(const Resampling::Axis& axis, double position) {
  return position > 0 ? std::min<double>(position, axis.input_size - 1) : 0;
}

}  // namespace

Resampling::Resampling(const Attributes& attributes)
    : mode(parse_enum<Mode>(attributes, "mode", {"nearest", "linear", "cubic"})),
      antialiases(attributes.integer("antialias", 0)),
      coordinates_(parse_enum<Coordinates>(attributes, "coordinate_transformation_mode",
                                           {"half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                                            "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize"})),
      rounding_(parse_enum<Rounding>(attributes, "nearest_mode",
                                     {"round_prefer_floor", "round_prefer_ceil", "floor", "ceil"})),
      aspect_(parse_enum<Aspect>(attributes, "keep_aspect_ratio_policy", {"stretch", "not_larger", "not_smaller"})),
      axes_(attributes.dims("axes")),
      excludes_outside_(attributes.integer("exclude_outside", 0)),
      cubic_coefficient_(attributes.real("cubic_coeff_a", -0.75f)) {}

Dims Resampling::infer_shape(const Call& call) const {
  Dims result;
  for (const Axis& axis : resolve_axes(call)) result.push_back(axis.output_size);
  return result;
}

Samples Resampling::compute_samples(const Axis& axis) const {
  return mode == Mode::nearest || !axis.is_resized() ? compute_nearest_samples(axis) : compute_filter_samples(axis);
}

std::vector<Resampling::Axis> Resampling::resolve_axes(const Call& call) const {
  const Tensor &x = call.input(0), &roi = call.optional(1);
  const Dims resized_axes = axes_.empty() ? make_identity_order(x.rank()) : axes_;
  const int count = resized_axes.size();
  const bool has_scales = call.has(2) && call.input(2).size() > 0, is_cropping = coordinates_ == Coordinates::crop;
  check(has_scales != (call.has(3) && call.input(3).size() > 0), "expected exactly one of scales and sizes; got ",
        has_scales ? "both" : "neither");
  check(call.input(has_scales ? 2 : 3).size() == count, has_scales ? "scales" : "sizes", " must have ", count,
        " elements; got ", call.input(has_scales ? 2 : 3).size());
  check(!is_cropping || (roi && roi.size() == 2 * count), "roi must have ", 2 * count, " elements; got ",
        roi ? roi.size() : 0);
  const Dims sizes = has_scales ? Dims() : call.input(3).to_dims();
  float uniform_scale = aspect_ == Aspect::not_larger ? INFINITY : 0;
  for (int index = 0; index < sizes.size(); ++index) {
    const float ratio = float(sizes[index]) / x.dim(resized_axes[index]);
    uniform_scale = aspect_ == Aspect::not_larger ? std::min(uniform_scale, ratio) : std::max(uniform_scale, ratio);
  }
  std::vector<Axis> axes;
  for (int64_t size : x.dims) axes.push_back({size, size});
  for (int index = 0; index < count; ++index) {
    Axis& axis = axes[normalize_axis(resized_axes[index], x.rank())];
    if (!has_scales && aspect_ == Aspect::stretch) {
      axis.output_size = sizes[index];
      axis.scale = float(axis.output_size) / axis.input_size;
    } else {
      axis.scale = has_scales ? call.input(2).data<float>()[index] : uniform_scale;
      check(axis.scale > 0 && axis.scale * axis.input_size < 1e15f,
            "scales must be positive and give a size below 1e15; got ", axis.scale);
      axis.output_size = has_scales ? axis.scale * axis.input_size : std::round(axis.scale * axis.input_size);
    }
    if (is_cropping) {
      axis.start = roi.data<float>()[index];
      axis.end = roi.data<float>()[count + index];
    }
  }
  return axes;
}

// In float32 and in this order of operations, since ties in the mode "nearest" depend on the rounding.
float Resampling::map_coordinate(const Axis& axis, float position) const {
  const float half_pixel = (position + 0.5f) / axis.scale - 0.5f, last = axis.input_size - 1;
  switch (coordinates_) {
    case Coordinates::half_pixel: return half_pixel;
    case Coordinates::symmetric:
      return axis.input_size / 2.0f * (1 - axis.output_size / (axis.scale * axis.input_size)) + half_pixel;
    case Coordinates::pytorch: return axis.output_size > 1 ? half_pixel : 0;
    case Coordinates::corners: return axis.output_size > 1 ? position * last / (axis.output_size - 1) : 0;
    case Coordinates::asymmetric: return position / axis.scale;
    case Coordinates::shifted: return (position + 0.5f) / axis.scale;
    default:
      return axis.output_size > 1
                 ? axis.start * last + position * (axis.end - axis.start) * last / (axis.output_size - 1)
                 : (axis.start + axis.end) / 2 * last;
  }
}

Samples Resampling::compute_nearest_samples(const Axis& axis) const {
  Samples samples;
  samples.weights.assign(axis.output_size, 1);
  for (int64_t position = 0; position < axis.output_size; ++position) {
    const double source = axis.is_resized() ? map_coordinate(axis, position) : position;
    samples.indices.push_back(clamp_index(axis, rounding_ == Rounding::floor         ? std::floor(source)
                                                : rounding_ == Rounding::ceil        ? std::ceil(source)
                                                : rounding_ == Rounding::prefer_ceil ? std::floor(source + 0.5)
                                                                                     : std::ceil(source - 0.5)));
  }
  return samples;
}

double Resampling::evaluate_filter(double distance) const {
  return mode == Mode::linear ? std::max(1 - distance, 0.0) : evaluate_cubic(distance, cubic_coefficient_);
}

Samples Resampling::compute_linear_samples(const Axis& axis, float denominator) const {
  Samples samples{2};
  for (int64_t position = 0; position < axis.output_size; ++position) {
    float source = axis.scale == 1 ? position : map_coordinate(axis, position);
    source = source > 0 ? std::min<float>(source, axis.input_size - 1) : 0;
    const int64_t low = clamp_index(axis, source), high = std::min(low + 1, axis.input_size - 1);
    if (denominator > 0) source = std::floor(source * denominator) / denominator;
    samples.indices.insert(samples.indices.end(), {low, high});
    samples.weights.insert(samples.weights.end(),
                           {low == high ? 0.5f : high - source, low == high ? 0.5f : source - low});
  }
  return samples;
}

Samples Resampling::compute_filter_samples(const Axis& axis) const {
  const double filter_scale = antialiases ? std::min(axis.scale, 1.0f) : 1;
  const int64_t radius = std::ceil((mode == Mode::linear ? 1 : 2) / filter_scale);
  Samples samples{2 * radius};
  for (int64_t position = 0; position < axis.output_size; ++position) {
    const double source = map_coordinate(axis, position), first = std::floor(source) - radius + 1;
    double weight_sum = 0;
    for (int64_t tap = 0; tap < samples.count; ++tap) {
      const double input_index = first + tap;
      const bool is_excluded = excludes_outside_ && (input_index < 0 || input_index >= axis.input_size);
      samples.indices.push_back(clamp_index(axis, input_index));
      weight_sum += samples.weights.emplace_back(
          is_excluded ? 0 : evaluate_filter(std::abs(input_index - source) * filter_scale));
    }
    if (weight_sum != 0)
      for (int64_t tap = 0; tap < samples.count; ++tap) samples.weights[position * samples.count + tap] /= weight_sum;
  }
  return samples;
}

}  // namespace opweld
