// Trigonometric functions on vectors, from their Taylor series on short intervals.
#pragma once

#include "ukernels/functions.h"

namespace opweld::simd {
namespace {

constexpr double kHalfPi = 1.5707963267948966;

// sin(x + quarter_turns * pi / 2)
OPWELD_INLINE Vec compute_sine(Vec x, int quarter_turns) {
  // Position encodings have angles in the hundreds of thousands, so whole turns are taken off in double precision.
  using DoubleVec = double __attribute__((vector_size(kLanes * 8)));
  constexpr float kMaxAngle = 4e6f;
  const Vec rounded = x * static_cast<float>(1 / kHalfPi) + kMagicBias;
  const DoubleVec turns = __builtin_convertvector(rounded - kMagicBias, DoubleVec);
  const Vec r = __builtin_convertvector(__builtin_convertvector(x, DoubleVec) - turns * kHalfPi, Vec), s = r * r;
  const Bits quadrant = (Bits)rounded + quarter_turns;
  const Vec odd =
      r * evaluate_polynomial(s, -1.0f / 39916800, 1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6, 1.0f);
  const Vec even = evaluate_polynomial(s, -1.0f / 3628800, 1.0f / 40320, -1.0f / 720, 1.0f / 24, -0.5f, 1.0f);
  const Vec value = (quadrant & 1) != 0 ? even : odd;
  Vec result = (quadrant & 2) != 0 ? -value : value;
  // Each lane selects its own formula, so that no result depends on another lane. NaN propagates through the series.
  const IntVec is_out_of_range = abs(x) >= kMaxAngle;
  if (!is_any_lane_set(is_out_of_range)) return result;
  for (int lane = 0; lane < kLanes; ++lane)
    if (is_out_of_range[lane]) result[lane] = quarter_turns ? __builtin_cosf(x[lane]) : __builtin_sinf(x[lane]);
  return result;
}

OPWELD_INLINE Vec compute_atan(Vec x) {
  // Measured from the nearest of 0, pi / 4 and pi / 2, the angle's tangent is at most tan(pi / 8).
  const Vec magnitude = abs(x);
  const IntVec is_large = magnitude > 2.41421356f, is_medium = magnitude > 0.414213562f;
  const Vec t = (is_large    ? splat(-1.0f)
                 : is_medium ? magnitude - 1.0f
                             : magnitude) /
                (is_large    ? magnitude
                 : is_medium ? magnitude + 1.0f
                             : splat(1.0f));
  const Vec base = is_large ? splat(kHalfPi) : is_medium ? splat(kHalfPi / 2) : Vec{};
  const Vec series = evaluate_polynomial(t * t, 1.0f / 17, -1.0f / 15, 1.0f / 13, -1.0f / 11, 1.0f / 9, -1.0f / 7,
                                         1.0f / 5, -1.0f / 3, 1.0f);
  return apply_sign(base + t * series, x);
}

}  // namespace
}  // namespace opweld::simd
