// A grouped ConvTranspose as a direct convolution: each output pixel sums the taps that reach it. A group's matmul
// would be too small for a GEMM, and its patches would cost more than its arithmetic.
#pragma once

#include "ops/conv/window.h"

namespace opweld {

class GroupedTransposedWeights {
 public:
  // `weights` is ONNX's, as [groups, channels per group, filters per group, taps].
  GroupedTransposedWeights(const Tensor& weights, Lifetime lifetime);

  // With fewer filters than this, a vector holds columns. Such a layer needs no groups to be faster than a GEMM.
  static constexpr int64_t kMinVectorFilters = 8;

  // `x` is non-empty, `bias` is optional, and `output` is channels-last.
  void convolve(const WindowGeometry& geometry, const Tensor& x, const Tensor& bias, const Tensor& output) const;

 private:
  // What a vector of sums holds, and the order of `weights_` for it.
  enum class VectorAxis {
    group_filters,  // [groups, taps, k, filters per group]
    all_filters,    // [taps, k, groups, filters per group]
    columns         // [groups, filters per group, taps, k]
  };

  // Returns dense pixels: [channels], or [k, filters] if a vector spans several groups.
  Tensor pack_input(const Tensor& x) const;
  // Returns [batch, filters, taps, plane]: the sums over k, before the taps are added.
  Tensor multiply_planes(const Tensor& x, int64_t plane_size) const;
  void convolve_pixels(const WindowGeometry& geometry, const Tensor& x, const Tensor& bias, const Tensor& output) const;
  void convolve_planes(const WindowGeometry& geometry, const Tensor& x, const Tensor& bias, const Tensor& output) const;

  int64_t groups_, k_, group_filters_;
  VectorAxis vector_axis_;
  Tensor weights_;
};

}  // namespace opweld
