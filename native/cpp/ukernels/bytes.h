// Conversions between vectors and bytes in memory. Only sources in this directory include this header.
#pragma once

#include "ukernels/vec.h"

namespace opweld::simd {
namespace {

OPWELD_INLINE IntVec load(const int32_t* source) { return (IntVec)load(reinterpret_cast<const float*>(source)); }
OPWELD_INLINE void store(int32_t* target, IntVec value) { store(reinterpret_cast<float*>(target), (Vec)value); }
OPWELD_INLINE Vec to_floats(IntVec x) { return __builtin_convertvector(x, Vec); }

OPWELD_INLINE Bits to_bfloat16(Vec x) {
  const Bits bits = (Bits)x;
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
}

// Rounds to nearest, ties to even. Requires |x| < 2^22.
OPWELD_INLINE IntVec round_to_int(Vec x) {
#if defined(__AVX512F__)
  return (IntVec)_mm512_cvtps_epi32(x);
#elif defined(__AVX2__)
  return (IntVec)_mm256_cvtps_epi32(x);
#else
  return (IntVec)(x + 12582912.0f) - 0x4b400000;
#endif
}

// A NaN becomes `low`.
OPWELD_INLINE IntVec clamp_and_round(Vec x, Vec low, Vec high) { return round_to_int(min_vec(max_vec(low, x), high)); }

// Loads `count` unsigned bytes into the first lanes.
OPWELD_INLINE IntVec load_bytes(const uint8_t* source, int count) {
#if defined(__AVX512F__)
  if (count == kLanes) return (IntVec)_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
  return (IntVec)_mm512_cvtepu8_epi32(_mm_maskz_loadu_epi8((1u << count) - 1, source));
#else
#if defined(__AVX2__)
  if (count == kLanes) return (IntVec)_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source)));
#endif
  IntVec result{};
  for (int lane = 0; lane < count; ++lane) result[lane] = source[lane];
  return result;
#endif
}

// Stores the low byte of each of the first `count` lanes.
OPWELD_INLINE void store_bytes(uint8_t* target, IntVec value, int count) {
#if defined(__AVX512F__)
  const __m128i bytes = _mm512_cvtepi32_epi8((__m512i)value);
  if (count == kLanes) return _mm_storeu_si128(reinterpret_cast<__m128i*>(target), bytes);
  _mm_mask_storeu_epi8(target, (1u << count) - 1, bytes);
#else
#if defined(__AVX2__)
  if (count == kLanes) {
    const __m256i low_bytes = _mm256_shuffle_epi8((__m256i)value, _mm256_set1_epi32(0x0c080400));
    const __m128i bytes = _mm_unpacklo_epi32(_mm256_castsi256_si128(low_bytes), _mm256_extracti128_si256(low_bytes, 1));
    return _mm_storel_epi64(reinterpret_cast<__m128i*>(target), bytes);
  }
#endif
  for (int lane = 0; lane < count; ++lane) target[lane] = value[lane];
#endif
}

}  // namespace
}  // namespace opweld::simd
