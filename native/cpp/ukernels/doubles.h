// exp and log on vectors of float64, to within 2 ULPs.
#pragma once

#include "ukernels/vec.h"

namespace opweld::simd {
namespace {

using Doubles = double __attribute__((vector_size(kLanes * 4)));
using Longs = int64_t __attribute__((vector_size(kLanes * 4)));
constexpr int kDoubleLanes = kLanes / 2;

constexpr double kLn2High = 0x1.62e42feep-1, kLn2Low = 0x1.a39ef35793c76p-33;  // a multiple of the first is exact
constexpr double kDoubleMagicBias = 0x1.8p52;  // adding it leaves the nearest integer in the low bits

// exp(x) = (1 + excess) * 2^power, with |excess| < 1/2.
template <int kTerms = 13>
struct Exponential {
  Doubles excess;
  Longs power;

  OPWELD_INLINE explicit Exponential(Doubles x) {
    const Doubles shifted = x * 1.4426950408889634 + kDoubleMagicBias, integer = shifted - kDoubleMagicBias;
    power = (Longs)shifted - (Longs)(Doubles{} + kDoubleMagicBias);
    const Doubles reduced = (x - integer * kLn2High) - integer * kLn2Low;
    Doubles series{};
    double factorial = 1;
    OPWELD_UNROLL
    for (int term = 2; term <= kTerms; ++term) factorial *= term;
    OPWELD_UNROLL
    for (int term = kTerms; term > 1; --term) {
      series = series * reduced + 1 / factorial;
      factorial /= term;
    }
    excess = series * reduced * reduced + reduced;
  }
};

OPWELD_INLINE Doubles make_power_of_two(Longs power) { return (Doubles)((power + 1023) * (int64_t{1} << 52)); }

OPWELD_INLINE Doubles exp(Doubles x) {
  const Exponential<> parts(x < -750.0 ? Doubles{} - 750 : x > 710.0 ? Doubles{} + 710 : x);
  const Longs half = parts.power >> 1;  // two factors, so that the result can underflow and overflow
  return (1 + parts.excess) * make_power_of_two(half) * make_power_of_two(parts.power - half);
}

OPWELD_INLINE Doubles log(Doubles x) {
  const Longs is_subnormal = x < 0x1p-1022, bits = (Longs)(is_subnormal ? x * 0x1p52 : x) & INT64_MAX;
  const Longs exponent = (bits - 0x3fe6a09e667f3bcd) >> 52;  // leaves a mantissa in [sqrt(1/2), sqrt(2))
  const Doubles excess = (Doubles)(bits - exponent * (int64_t{1} << 52)) - 1, ratio = excess / (excess + 2);
  const Doubles integer =
      (Doubles)(exponent + (is_subnormal & -52) + (Longs)(Doubles{} + kDoubleMagicBias)) - kDoubleMagicBias;
  Doubles series{};
  OPWELD_UNROLL
  for (int power = 21; power > 1; power -= 2) series = series * (ratio * ratio) + 2.0 / power;
  const Doubles result =
      integer * kLn2High + (excess - (ratio * (excess - series * (ratio * ratio)) - integer * kLn2Low));
  const Doubles special = x == 0.0 ? Doubles{} - kInfinity : x < 0.0 ? Doubles{} + __builtin_nan("") : x;
  return ((x > 0.0) & (x < double{kInfinity})) ? result : special;
}

}  // namespace
}  // namespace opweld::simd
