// The geometry of ONNX's Resize: the input indices and weights of each output index.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// `names` are in the order of the enumeration.
template <class Choice>
Choice parse_enum(const Attributes& attributes, const char* name, std::initializer_list<const char*> names) {
  const std::string& text = attributes[name].text();
  const auto found = std::find(names.begin(), names.end(), text);
  check(found != names.end(), "unsupported value of ", name, ": '", text, "'");
  return static_cast<Choice>(found - names.begin());
}

// The cubic convolution kernel. `coefficient` is ONNX's cubic_coeff_a.
inline double evaluate_cubic(double distance, double coefficient) {
  if (distance <= 1) return ((coefficient + 2) * distance - (coefficient + 3)) * distance * distance + 1;
  return distance < 2 ? (((distance - 5) * distance + 8) * distance - 4) * coefficient : 0;
}

// For each output index along an axis, `count` input indices and their weights.
struct Samples {
  int64_t count = 1;
  std::vector<int64_t> indices;
  std::vector<float> weights;
};

// A call has Resize's inputs: x, of which only the shape is read, then roi, scales and sizes.
class Resampling {
 public:
  enum class Mode { nearest, linear, cubic };
  enum class Coordinates { half_pixel, symmetric, pytorch, corners, asymmetric, shifted, crop };
  enum class Rounding { prefer_floor, prefer_ceil, floor, ceil };
  enum class Aspect { stretch, not_larger, not_smaller };

  struct Axis {
    int64_t input_size, output_size;
    float scale = 1, start = 0, end = 1;

    bool is_resized() const { return scale != 1 || input_size != output_size || start != 0 || end != 1; }
  };

  explicit Resampling(const Attributes& attributes);

  Dims infer_shape(const Call& call) const;
  // Valid in every mode, and for an axis that is not resized.
  Samples compute_samples(const Call& call, int axis) const { return compute_samples(resolve_axes(call)[axis]); }

  std::vector<Axis> resolve_axes(const Call& call) const;
  Samples compute_samples(const Axis& axis) const;
  // Two taps per output. If `denominator` is positive, the weights are multiples of 1 / denominator.
  Samples compute_linear_samples(const Axis& axis, float denominator) const;
  float map_coordinate(const Axis& axis, float position) const;
  bool crops() const { return coordinates_ == Coordinates::crop; }

  const Mode mode;
  const bool antialiases;

 private:
  Samples compute_nearest_samples(const Axis& axis) const;
  Samples compute_filter_samples(const Axis& axis) const;
  double evaluate_filter(double distance) const;

  Coordinates coordinates_;
  Rounding rounding_;
  Aspect aspect_;
  Dims axes_;
  bool excludes_outside_;
  float cubic_coefficient_;
};

}  // namespace opweld
