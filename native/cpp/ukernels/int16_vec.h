// Vectors of int16, as pairs in 32-bit lanes. Each function has a portable form, for any vector size.
#pragma once

#include "ukernels/bytes.h"

namespace opweld::simd {
namespace {

using ShortVec = uint16_t __attribute__((vector_size(kLanes * 4)));

OPWELD_INLINE IntVec get_low_shorts(IntVec pairs) { return (IntVec)((Bits)pairs << 16) >> 16; }
OPWELD_INLINE IntVec get_high_shorts(IntVec pairs) { return pairs >> 16; }
OPWELD_INLINE IntVec make_pairs(IntVec low, IntVec high) { return (IntVec)((Bits)high << 16) | (low & 0xffff); }
OPWELD_INLINE IntVec add_shorts(IntVec a, IntVec b) { return (IntVec)((ShortVec)a + (ShortVec)b); }

// vpmaddwd: the dot product of each two pairs.
OPWELD_INLINE IntVec multiply_pairs(IntVec a, IntVec b) {
#if defined(__AVX512F__)
  return (IntVec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#elif defined(__AVX2__)
  return (IntVec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(OPWELD_X86)
  return (IntVec)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  return get_low_shorts(a) * get_low_shorts(b) + get_high_shorts(a) * get_high_shorts(b);
#endif
}

// vpdpwssd. In assembly, since the variants are compiled without the extensions that only some of their CPUs have.
OPWELD_INLINE IntVec accumulate_vnni(IntVec sum, IntVec a, IntVec b) {
#if defined(__AVX512F__)
  asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVX2__)
  asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
  sum += multiply_pairs(a, b);
#endif
  return sum;
}

// Without the barrier, GCC reassociates the sums of an unrolled loop, and spills them.
OPWELD_INLINE IntVec accumulate_products(IntVec sum, IntVec a, IntVec b) {
  sum += multiply_pairs(a, b);
#ifdef OPWELD_X86
  asm volatile("" : OPWELD_VECTOR(sum));
#endif
  return sum;
}

// Converts the lanes of `first`, then those of `second`, to int16.
OPWELD_INLINE IntVec pack_shorts(IntVec first, IntVec second) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  return (IntVec)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)first, (__m256i)second), 0xd8);
#else
  const IntVec even_lanes = make_lane_indices() * 2;
  return make_pairs((IntVec)shuffle((Vec)first, (Vec)second, even_lanes),
                    (IntVec)shuffle((Vec)first, (Vec)second, even_lanes + 1));
#endif
}

}  // namespace
}  // namespace opweld::simd
