// GELU on a matrix. With AVX-512 it uses tables that fit the registers: a third of the time of `gelu_erf`, and as
// exact.
#pragma once

#include "ukernels/functions.h"
#include "ukernels/map.h"

namespace opweld::simd {
namespace {

#ifdef __AVX512F__
// The normal distribution's mass beyond t, as a polynomial in t's distance from the nearest quarter. A column per
// quarter, interpolated at Chebyshev nodes; the highest power first.
alignas(64) constexpr float kNormalTail[5][32] = {
    {0.0f,           -1.1794008e-2f, -2.0110527e-2f, -2.2878917e-2f,
     -2.012488e-2f,  -1.3663629e-2f, -6.08393e-3f,   3.676637e-4f,
     4.4729197e-3f,  6.1178044e-3f,  5.924022e-3f,   4.751647e-3f,
     3.326037e-3f,   2.0816629e-3f,  1.1807361e-3f,  6.1205425e-4f,
     2.9157856e-4f,  1.2816573e-4f,  5.2132596e-5f,  1.9666932e-5f,
     6.893057e-6f,   2.2477175e-6f,  6.826847e-7f,   1.9331058e-7f,
     5.1072888e-8f,  1.2598375e-8f,  2.9031944e-9f,  6.2530153e-10f,
     1.2593343e-10f, 2.3724338e-11f, 4.1820826e-12f, 0.0f},
    {6.6295944e-2f,   6.025173e-2f,    4.391873e-2f,    2.1960706e-2f,
     7.853248e-5f,    -1.7006662e-2f,  -2.6868379e-2f,  -2.9573685e-2f,
     -2.6951509e-2f,  -2.1481289e-2f,  -1.5350199e-2f,  -9.967959e-3f,
     -5.9307455e-3f,  -3.250697e-3f,   -1.6475875e-3f,  -7.7431824e-4f,
     -3.3813386e-4f,  -1.3742056e-4f,  -5.204263e-5f,   -1.8384633e-5f,
     -6.063208e-6f,   -1.8681152e-6f,  -5.3803706e-7f,  -1.4492502e-7f,
     -3.6524295e-8f,  -8.615627e-9f,   -1.9028181e-9f,  -3.9358133e-10f,
     -7.6261546e-11f, -1.3845399e-11f, -2.3556918e-12f, 0.0f},
    {0.0f,          4.833337e-2f,  8.80161e-2f,    1.12926304e-1f, 1.2098521e-1f, 1.14155635e-1f,
     9.713825e-2f,  7.5492755e-2f, 5.399107e-2f,   3.5707183e-2f,  2.1910414e-2f, 1.25036575e-2f,
     6.6477642e-3f, 3.2971886e-3f, 1.527181e-3f,   6.611068e-4f,   2.6765416e-4f, 1.0139865e-4f,
     3.5961715e-5f, 1.1944321e-5f, 3.7164903e-6f,  1.0836084e-6f,  2.9612875e-7f, 7.586564e-8f,
     1.8223943e-8f, 4.105245e-9f,  8.6734986e-10f, 1.7189385e-10f, 3.19583e-11f,  5.5744996e-12f,
     9.12356e-13f,  0.0f},
    {-3.9894152e-1f, -3.8666746e-1f,  -3.5206497e-1f,  -3.0113745e-1f,
     -2.4197103e-1f, -1.8264954e-1f,  -1.2951805e-1f,  -8.627765e-2f,
     -5.399114e-2f,  -3.1739686e-2f,  -1.752825e-2f,   -9.093477e-3f,
     -4.431764e-3f,  -2.0289822e-3f,  -8.7263854e-4f,  -3.5256954e-4f,
     -1.3381631e-4f, -4.771191e-5f,   -1.5980764e-5f,  -5.0282956e-6f,
     -1.4862644e-6f, -4.12689e-7f,    -1.0764668e-7f,  -2.63772e-8f,
     -6.071647e-9f,  -1.3129053e-9f,  -2.666912e-10f,  -5.08899e-11f,
     -9.122238e-12f, -1.5360923e-12f, -2.4298445e-13f, 0.0f},
    {5e-1f,          4.0129367e-1f,  3.0853754e-1f,  2.2662735e-1f, 1.5865526e-1f,  1.0564978e-1f,  6.68072e-2f,
     4.0059157e-2f,  2.2750132e-2f,  1.2224473e-2f,  6.2096654e-3f, 2.9797633e-3f,  1.349898e-3f,   5.7702506e-4f,
     2.3262909e-4f,  8.8417284e-5f,  3.1671243e-5f,  1.0688525e-5f, 3.397673e-6f,   1.0170833e-6f,  2.8665158e-7f,
     7.60496e-8f,    1.8989562e-8f,  4.4621724e-9f,  9.865877e-10f, 2.0522634e-10f, 4.0160007e-11f, 7.392258e-12f,
     1.2798125e-12f, 2.0838581e-13f, 3.1908917e-14f, 0.0f}};

// Several vectors go through each step together, since one alone would wait on its own results.
template <int kCount>
OPWELD_INLINE void compute_gelu_vectors(float* target, const float* source, int last_lanes) {
  constexpr int kToNearestQuarter = 2 << 4 | _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC;
  Vec x[kCount], magnitude[kCount], distance[kCount], quarter[kCount], tail[kCount];
  OPWELD_UNROLL
  for (int index = 0; index < kCount; ++index) {
    x[index] = load(source + index * kLanes, last_lanes);
    magnitude[index] = min_vec(abs(x[index]), splat(7.75f));
    quarter[index] = magnitude[index] + kMagicBias / 4;
    distance[index] = _mm512_reduce_ps(magnitude[index], kToNearestQuarter);
  }
  OPWELD_UNROLL
  for (int power = 0; power < 5; ++power) {
    const Vec low = load(kNormalTail[power]), high = load(kNormalTail[power] + kLanes);
    OPWELD_UNROLL
    for (int index = 0; index < kCount; ++index) {
      const Vec coefficient = _mm512_permutex2var_ps(low, (__m512i)quarter[index], high);
      tail[index] = power ? tail[index] * distance[index] + coefficient : coefficient;
    }
  }
  OPWELD_UNROLL
  for (int index = 0; index < kCount; ++index)  // x * 0 makes NaN of minus infinity, as the formula does
    store(target + index * kLanes, x[index] * (x[index] > 0.0f ? splat(1.0f) : Vec{}) - magnitude[index] * tail[index],
          last_lanes);
}

OPWELD_INLINE void compute_gelu_rows(float* target, int64_t row_stride, Operand x, int64_t rows, int64_t columns) {
  constexpr int kUnroll = 2;
  for (; rows > 0; --rows, target += row_stride, x.data += x.row_stride) {
    int64_t index = 0;
    for (; index + kUnroll * kLanes <= columns; index += kUnroll * kLanes)
      compute_gelu_vectors<kUnroll>(target + index, x.data + index, kLanes);
    for (; index < columns; index += kLanes)
      compute_gelu_vectors<1>(target + index, x.data + index, min<int64_t>(columns - index, kLanes));
  }
}

#else
// The vectors are `source_stride` and `target_stride` apart.
template <int kCount>
OPWELD_INLINE void compute_gelu_vectors(float* target, int64_t target_stride, const float* source,
                                        int64_t source_stride, int lanes = kLanes) {
  Vec results[kCount];
  compute_gelu_erf(results, [=](int index) OPWELD_INLINED { return load(source + index * source_stride, lanes); });
  OPWELD_UNROLL
  for (int index = 0; index < kCount; ++index) store(target + index * target_stride, results[index], lanes);
}

// Interleaves vectors along a row, and across rows for the remaining columns, which are all that a GEMM's panel has.
inline void compute_gelu_rows(float* target, int64_t row_stride, Operand x, int64_t rows, int64_t columns) {
  constexpr int kCount = 6;
  const int64_t blocked_columns = columns / (kCount * kLanes) * (kCount * kLanes);
  for (int64_t count; rows > 0; rows -= count, target += count * row_stride, x.data += count * x.row_stride) {
    count = min<int64_t>(rows, kCount);
    for (int64_t row = 0; row < count; ++row)
      for (int64_t column = 0; column < blocked_columns; column += kCount * kLanes)
        compute_gelu_vectors<kCount>(target + row * row_stride + column, kLanes, x.data + row * x.row_stride + column,
                                     kLanes);
    int64_t column = blocked_columns;
    for (; count == kCount && column + kLanes <= columns; column += kLanes)
      compute_gelu_vectors<kCount>(target + column, row_stride, x.data + column, x.row_stride);
    for (; column < columns; column += kLanes)
      for (int64_t row = 0; row < count; ++row)
        compute_gelu_vectors<1>(target + row * row_stride + column, 0, x.data + row * x.row_stride + column, 0,
                                min<int64_t>(columns - column, kLanes));
  }
}
#endif

}  // namespace
}  // namespace opweld::simd
