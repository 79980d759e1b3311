// The vector type of the variant being compiled. Only sources in this directory include this.
#pragma once

#ifdef OPWELD_X86
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "ukernels/isa.h"

#define OPWELD_INLINED __attribute__((always_inline))  // for lambdas
#define OPWELD_INLINE inline OPWELD_INLINED
// An operand of inline assembly that stays in a vector register.
#ifdef __aarch64__
#define OPWELD_VECTOR(value) "+w"(value)
#else
#define OPWELD_VECTOR(value) "+v"(value)
#endif
#ifdef __SANITIZE_ADDRESS__
#define OPWELD_UNROLL  // unrolled tiles with a check on each access take minutes to compile
#else
#define OPWELD_UNROLL _Pragma("GCC unroll 32")
#endif

namespace opweld::simd {
namespace {

constexpr Isa kIsa = Isa::OPWELD_ISA;
constexpr int kLanes = get_lane_count(kIsa);
constexpr float kInfinity = __builtin_inff();

using Vec = float __attribute__((vector_size(kLanes * 4)));
using IntVec = int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));

template <class T>
OPWELD_INLINE T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
OPWELD_INLINE T max(T a, T b) {
  return b > a ? b : a;
}

OPWELD_INLINE Vec splat(float value) { return value - Vec{}; }

OPWELD_INLINE IntVec make_lane_indices() {
  IntVec indices{};
  OPWELD_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

OPWELD_INLINE Vec load(const float* source) {
  Vec result;
  __builtin_memcpy(&result, source, sizeof result);
  return result;
}

OPWELD_INLINE void store(float* target, Vec value) { __builtin_memcpy(target, &value, sizeof value); }

// The first `count` lanes (0 to kLanes); the rest are zero, and their memory is not touched.
OPWELD_INLINE Vec load(const float* source, int count) {
#if defined(__AVX512F__)
  return _mm512_maskz_loadu_ps((1u << count) - 1, source);
#elif defined(__AVX2__)
  return count == kLanes ? load(source) : _mm256_maskload_ps(source, (__m256i)(make_lane_indices() < count));
#else
  if (count == kLanes) return load(source);
  Vec result{};
  __builtin_memcpy(&result, source, count * sizeof(float));
  return result;
#endif
}

OPWELD_INLINE void store(float* target, Vec value, int count) {
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(target, (1u << count) - 1, value);
#else
  // AVX2's masked store is microcoded on AMD.
  if (count == kLanes) return store(target, value);
  OPWELD_UNROLL
  for (int lane = 0; lane < kLanes - 1; ++lane)
    if (lane < count) __builtin_memcpy(target + lane, reinterpret_cast<const float*>(&value) + lane, sizeof(float));
#endif
}

// Calls body(offset, lanes) over `count` elements. For whole vectors `lanes` is a constant.
template <class Body>
OPWELD_INLINE void for_vectors(int64_t count, Body body) {
  int64_t offset = 0;
  for (; offset + kLanes <= count; offset += kLanes) body(offset, kLanes);
  if (offset < count) body(offset, static_cast<int>(count - offset));
}

// Unrolled by 4, for a body whose cost is close to the loop overhead.
template <class Body>
OPWELD_INLINE void for_vectors_unrolled(int64_t count, Body body) {
  constexpr int kUnrolledLanes = 4 * kLanes;
  int64_t start = 0;
  for (; start + kUnrolledLanes <= count; start += kUnrolledLanes) {
    OPWELD_UNROLL
    for (int offset = 0; offset < kUnrolledLanes; offset += kLanes) body(start + offset, kLanes);
  }
  for_vectors(count - start, [&](int64_t offset, int lanes) OPWELD_INLINED { body(start + offset, lanes); });
}

OPWELD_INLINE Vec fill_tail_lanes(Vec value, int count, float fill_value) {
  return count == kLanes ? value : make_lane_indices() < count ? value : splat(fill_value);
}

// NaN in `x` propagates; NaN in `bound` does not.
OPWELD_INLINE Vec max_vec(Vec x, Vec bound) {
#if defined(__AVX512F__)
  return _mm512_max_ps(bound, x);
#elif defined(__AVX2__)
  return _mm256_max_ps(bound, x);
#else
  return bound > x ? bound : x;
#endif
}
OPWELD_INLINE Vec min_vec(Vec x, Vec bound) {
#if defined(__AVX512F__)
  return _mm512_min_ps(bound, x);
#elif defined(__AVX2__)
  return _mm256_min_ps(bound, x);
#else
  return bound < x ? bound : x;
#endif
}
OPWELD_INLINE Vec clamp(Vec x, float low, float high) { return min_vec(max_vec(x, splat(low)), splat(high)); }

OPWELD_INLINE Vec abs(Vec x) { return (Vec)((IntVec)x & 0x7fffffff); }
OPWELD_INLINE Vec apply_sign(Vec magnitude, Vec x) { return (Vec)((IntVec)magnitude | ((IntVec)x & ~0x7fffffff)); }

// Lane i is lane indices[i] of the concatenation of a and b. `indices` should be a compile-time constant.
OPWELD_INLINE Vec shuffle(Vec a, Vec b, IntVec indices) {
#ifdef __clang__
  Vec result;
  OPWELD_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = (indices[lane] & kLanes ? b : a)[indices[lane] % kLanes];
  return result;
#else
  return __builtin_shuffle(a, b, indices);
#endif
}

template <class Combine>
OPWELD_INLINE float reduce_lanes(Vec value, Combine combine) {
  OPWELD_UNROLL
  for (int distance = kLanes / 2; distance > 0; distance /= 2)
    value = combine(value, shuffle(value, value, make_lane_indices() ^ distance));
  return value[0];
}
OPWELD_INLINE float reduce_add_lanes(Vec value) {
  return reduce_lanes(value, [](Vec a, Vec b) { return a + b; });
}
OPWELD_INLINE float reduce_max_lanes(Vec value) {
  return reduce_lanes(value, [](Vec a, Vec b) { return max_vec(a, b); });
}

OPWELD_INLINE bool is_any_lane_set(IntVec mask) { return reduce_max_lanes(mask ? splat(1.0f) : Vec{}) > 0; }

// The compiler vectorizes this where the function is an instruction.
template <class Function>
OPWELD_INLINE Vec map_each_lane(Vec x, Function function) {
  Vec result;
  for (int lane = 0; lane < kLanes; ++lane) result[lane] = function(x[lane]);
  return result;
}

}  // namespace
}  // namespace opweld::simd
