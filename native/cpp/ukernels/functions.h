// Transcendental functions on vectors. The polynomials and their ratios are minimax fits; results are within a few
// ULPs.
#pragma once

#include "ukernels/vec.h"

namespace opweld::simd {
namespace {

constexpr float kLog2E = 1.44269504f;

// Coefficients from the highest power down.
template <class... Rest>
OPWELD_INLINE Vec evaluate_polynomial(Vec x, float highest, Rest... rest) {
  Vec result = splat(highest);
  ((result = result * x + rest), ...);
  return result;
}

constexpr float kMagicBias = 12582912.0f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits

// For |x| <= 1/2.
OPWELD_INLINE Vec exp2_fraction(Vec x) {
  return evaluate_polynomial(x, 0.00132647275f, 0.00967151306f, 0.0555073375f, 0.240222421f, 0.693146978f, 1.0f);
}

// 2^(integer + fraction), for an integer in [-160, 130] and |fraction| <= 1/2.
OPWELD_INLINE Vec compute_exp2(Vec integer, Vec fraction) {
  const Vec value = exp2_fraction(fraction);
#ifdef __AVX512F__
  return _mm512_scalef_ps(value, integer);
#else
  // In two factors, so that the result can underflow and overflow.
  const IntVec exponent = __builtin_convertvector(integer, IntVec), half = exponent >> 1;
  return value * (Vec)((half + 127) << 23) * (Vec)((exponent - half + 127) << 23);
#endif
}

OPWELD_INLINE Vec round_to_nearest(Vec x) {
#ifdef __AVX512F__
  return _mm512_roundscale_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
#else
  return (x + kMagicBias) - kMagicBias;
#endif
}

OPWELD_INLINE Vec exp2_in_range(Vec x) {
  const Vec integer = round_to_nearest(x);
  return compute_exp2(integer, x - integer);
}

// For x in [-126, 128], whose integer part fits a float's exponent. It may overflow from 127.5 on.
OPWELD_INLINE Vec exp2_normal(Vec x) {
#ifdef __AVX512F__
  return exp2_in_range(x);
#else
  const Vec biased = x + (kMagicBias + 127);
  return exp2_fraction(x - (biased - (kMagicBias + 127))) * (Vec)((Bits)biased << 23);
#endif
}

OPWELD_INLINE Vec exp(Vec x) {
  x = clamp(x, -110.0f, 89.5f);
  const Vec integer = (x * kLog2E + kMagicBias) - kMagicBias;
  // ln 2 in two parts keeps the remainder exact.
  return compute_exp2(integer, ((x - integer * 0.693359375f) + integer * 2.12194440e-4f) * kLog2E);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
#define OPWELD_SCALED_EXP
constexpr float kExpScale = 0x1p32f;

// kExpScale * exp(x), for x up to 60. That is normal where exp(x) is not, so it needs only one factor for its exponent.
OPWELD_INLINE Vec compute_scaled_exp(Vec x) {
  constexpr float kBias = kMagicBias + 127 + 32;
  x = max_vec(x, splat(-110.2f));  // whose factor is 0
  const Vec biased = x * kLog2E + kBias;
  return exp2_fraction(_mm256_fmsub_ps(x, splat(kLog2E), biased - kBias)) * (Vec)((Bits)biased << 23);
}
#endif

// For x <= 0, where a logarithm may follow. Masked scores give zero without an underflow, which is slow on some CPUs.
OPWELD_INLINE Vec exp_nonpositive(Vec x) {
#ifdef OPWELD_SCALED_EXP
  return compute_scaled_exp(x) * (1 / kExpScale);
#else
  const IntVec underflows = x < -104.0f;
  return underflows ? Vec{} : exp2_in_range((underflows ? Vec{} : x) * kLog2E);
#endif
}

OPWELD_INLINE Vec log(Vec x) {
  const IntVec is_subnormal = x < 1.17549435e-38f;
  const IntVec bits = (IntVec)(is_subnormal ? x * 8388608.0f : x) & 0x7fffffff;
  const IntVec exponent = (bits - 0x3f3504f3) >> 23;  // leaves a mantissa in [sqrt(1/2), sqrt(2))
  const Vec mantissa = (Vec)(bits - exponent * (1 << 23));
  const Vec s = (mantissa - 1.0f) / (mantissa + 1.0f);
  const Vec result = __builtin_convertvector(exponent + (is_subnormal & -23), Vec) * 0.693147181f +
                     s * evaluate_polynomial(s * s, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f);
  const Vec special = x == 0.0f ? splat(-kInfinity) : x < 0.0f ? splat(__builtin_nanf("")) : x;
  return ((x > 0.0f) & (x < kInfinity)) ? result : special;
}

// Uses exp(x) / (1 + exp(x)), because exp(-x) overflows while the result is still representable.
OPWELD_INLINE Vec sigmoid(Vec x) {
#ifdef OPWELD_SCALED_EXP
  const Vec odds = compute_scaled_exp(min_vec(x, splat(20.0f)));
  return odds / (kExpScale + odds);
#else
  const Vec odds = exp(min_vec(x, splat(20.0f)));
  return odds / (1.0f + odds);
#endif
}

OPWELD_INLINE Vec swish(Vec x, float alpha) {
  Vec power = x * (-alpha * kLog2E);
#ifndef __AVX512F__  // whose scaling takes any exponent, and gives 0 or infinity for an infinite one
  power = clamp(power, -64.0f, 128.0f);
#endif
  return x / (1.0f + exp2_normal(power));
}

// The rational approximations of tanh and erf reach 1 where x * x saturates; beyond it, the result is clamped.
OPWELD_INLINE Vec tanh(Vec x) {
  const Vec square = min_vec(x * x, splat(81.0f));
  const Vec numerator =
      evaluate_polynomial(square, 1.3419819e-08f, 2.06612604e-05f, 0.00349899591f, 0.133839801f, 1.0f);
  const Vec denominator =
      evaluate_polynomial(square, 7.80472817e-07f, 0.000329103816f, 0.0258902051f, 0.46717301f, 1.0f);
  return clamp(x * numerator / denominator, -1, 1);
}

OPWELD_INLINE Vec erf(Vec x) {
  const Vec square = min_vec(x * x, splat(16.0f));
  const Vec numerator = evaluate_polynomial(square, 1.98987868e-06f, 0.000283824076f, 0.00385641772f, 0.0530194789f,
                                            0.192935333f, 1.12837923f);
  const Vec denominator =
      evaluate_polynomial(square, 3.74130323e-05f, 0.00117875915f, 0.0151539352f, 0.115096264f, 0.504317284f, 1.0f);
  return clamp(x * numerator / denominator, -1, 1);
}

// Several vectors go through each stage together, since the scheduler cannot overlap such long dependency chains.
// load_input(index) is called twice for each, which saves registers.
template <int kCount, class LoadInput>
OPWELD_INLINE void compute_gelu_erf(Vec (&results)[kCount], LoadInput load_input) {
  // The base-2 logarithm of the normal distribution's mass beyond t, for t in [0, 8]; the highest power first.
  constexpr float kLogTail[] = {-2.33440501e-06f, 3.37318605e-05f, -0.000161268202f,
                                -0.000191758882f, 0.00712692845f,  -0.0525336503f,
                                -0.459198272f,    -1.15110604f,    -1.0f};
  Vec magnitudes[kCount];
  OPWELD_UNROLL
  for (int index = 0; index < kCount; ++index) {
    const Vec magnitude = abs(load_input(index));
    magnitudes[index] = (IntVec)magnitude < (IntVec)splat(8.0f) ? magnitude : Vec{};
    results[index] = splat(kLogTail[0]);
  }
  OPWELD_UNROLL
  for (int power = 1; power < 9; ++power) {
    OPWELD_UNROLL
    for (int index = 0; index < kCount; ++index) {
      results[index] = results[index] * magnitudes[index] + kLogTail[power];
      asm volatile("" : OPWELD_VECTOR(results[index]));  // keeps this order
    }
  }
  OPWELD_UNROLL
  for (int index = 0; index < kCount; ++index) {
    const Vec x = load_input(index);  // x * 0 makes NaN of minus infinity, as the formula does
    results[index] = x * ((IntVec)x > 0 ? splat(1.0f) : Vec{}) - magnitudes[index] * exp2_normal(results[index]);
  }
}

OPWELD_INLINE Vec gelu_erf(Vec x) {
  Vec results[1];
  compute_gelu_erf(results, [=](int) { return x; });
  return results[0];
}

OPWELD_INLINE Vec gelu_tanh(Vec x) {
  constexpr float kScale = -2 * 0.797884561f * kLog2E;
  return x / (1.0f + exp2_normal(clamp(x * (x * x * (kScale * 0.044715f) + kScale), -64.0f, 128.0f)));
}

OPWELD_INLINE Vec log1p(Vec x) {
  const Vec sum = 1.0f + x;
  return log(sum) + (x - (sum - 1.0f)) / sum;  // the last term compensates the rounding of the sum
}

OPWELD_INLINE Vec softplus(Vec x) { return max_vec(x, Vec{}) + log1p(exp(-abs(x))); }

OPWELD_INLINE Vec mish(Vec x) {
  const Vec e = exp(min_vec(x, splat(20.0f))), n = e * (e + 2.0f);
  return x * (n / (n + 2.0f));
}

}  // namespace
}  // namespace opweld::simd
