// Horizontal sums of kLanes vectors at once. Only micro-kernels include this.
#pragma once

#include "ukernels/vec.h"

namespace opweld::simd {
namespace {

// Lane i is the sum of the lanes of vectors[i].
OPWELD_INLINE Vec reduce_add_each(Vec (&vectors)[kLanes]) {
  const IntVec even = make_lane_indices() * 2, odd = even + 1;
  OPWELD_UNROLL
  for (int count = kLanes / 2; count > 0; count /= 2) {
    OPWELD_UNROLL
    for (int index = 0; index < count; ++index) {
      const Vec a = vectors[2 * index], b = vectors[2 * index + 1];
      vectors[index] = shuffle(a, b, even) + shuffle(a, b, odd);
    }
  }
  return vectors[0];
}

}  // namespace
}  // namespace opweld::simd
