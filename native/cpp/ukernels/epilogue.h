// The post-ops that a micro-kernel applies while its tile is in registers.
#pragma once

#include "ukernels/map.h"

namespace opweld::simd {

// The addend is applied before the activation.
struct Epilogue {
  enum class Activation {
    none,
    clamp,  // clamp(x, low, high)
    gate,   // x * clamp(x * slope + offset, low, high) + shift: a hard-swish with the scale and shift after it
    prelu,  // x < 0 ? x * slopes[column] : x
  };

  const float* addend = nullptr;  // at the first row and column that are computed
  int64_t addend_stride = 0;
  Activation activation = Activation::none;
  float low = 0, high = 0, slope = 0, offset = 0, shift = 0;
  const float* slopes = nullptr;  // at the first column that is computed
};

}  // namespace opweld::simd
