#include "ukernels/int16_gemm.h"
#include "ukernels/int16_vec.h"
#include "ukernels/tile.h"

namespace opweld::simd {
namespace {

// Rounding adds at most sqrt(kInt16GroupSize) to a norm, and 46,340 is the square root of 2^31.
constexpr float kMaxNorm = 46300;
constexpr float kMinScale = 0x1p-126f;  // its reciprocal is finite
constexpr float kMaxWeight = 1e30f;     // an int32 sum times the weights' scale is finite

// The paired method adds an input to a weight in int16. Inputs get the larger range, since they have the outliers.
constexpr float get_max_input_level(Int16Method method) { return method == Int16Method::paired ? 21000 : 32767; }
constexpr float get_max_weight_level(Int16Method method) { return method == Int16Method::paired ? 11767 : 32767; }

OPWELD_INLINE Vec compute_sqrt(Vec x) {
  return map_each_lane(x, [](float value) { return __builtin_sqrtf(value); });
}

// Quantizes one vector of columns of one group.
void quantize_columns(int32_t* target, const float* weights, int64_t count, int64_t width, Int16Method method) {
  Vec abs_max = splat(kMinScale), squares{};
  for (int64_t k = 0; k < count; ++k) abs_max = max_vec(abs_max, abs(load(weights + k * width)));
  const Vec normalizer = 1 / abs_max;
  for (int64_t k = 0; k < count; ++k) {
    const Vec normalized = load(weights + k * width) * normalizer;
    squares += normalized * normalized;
  }
  const float max_level = get_max_weight_level(method);
  const Vec relative_scale = max_vec(compute_sqrt(squares) / kMaxNorm, splat(1 / max_level));
  const Vec scale = max_vec(relative_scale * abs_max, splat(kMinScale)), factor = 1 / scale;
  const auto quantize = [&](int64_t k) OPWELD_INLINED {
    if (k >= count) return IntVec{};
    // Only zero becomes zero, since an infinite input times zero is NaN.
    const Vec weight = load(weights + k * width);
    return weight == 0 ? IntVec{} : round_to_int(apply_sign(max_vec(abs(weight) * factor, splat(1)), weight));
  };
  IntVec correction{};
  for (int64_t k = 0; k < get_padded_k(count); k += 4) {
    const IntVec first = make_pairs(quantize(k), quantize(k + 1)),
                 second = make_pairs(quantize(k + 2), quantize(k + 3));
    store(target + (2 + k / 2) * width, first);
    store(target + (3 + k / 2) * width, second);
    correction -= multiply_pairs(first, second);
  }
  store(target, (IntVec)(abs_max <= kMaxWeight ? scale : splat(__builtin_nanf(""))));
  store(target + width, correction);
}

// Calls visit(offset, first, second) for each two vectors of a group, which is padded with zeros.
template <class Visit>
OPWELD_INLINE void for_vector_pairs(const float* values, int count, Visit visit) {
  if (count == kInt16GroupSize) {
    OPWELD_UNROLL
    for (int offset = 0; offset < kInt16GroupSize; offset += 2 * kLanes)
      visit(offset, load(values + offset), load(values + offset + kLanes));
    return;
  }
  for (int offset = 0; offset < get_padded_k(count); offset += 2 * kLanes) {
    const int remaining = max(count - offset, 0);
    visit(offset, load(values + offset, min(remaining, kLanes)),
          remaining > kLanes ? load(values + offset + kLanes, min(remaining - kLanes, kLanes)) : Vec{});
  }
}

// For a group whose sum of squares overflows or underflows.
[[gnu::noinline]] float compute_extreme_scale(const float* values, int count, float abs_max, float max_level) {
  if (abs_max == kInfinity) return kInfinity;
  if (abs_max < kMinScale) return kMinScale;
  Vec squares{};
  for_vectors(count, [&](int64_t offset, int lanes) {
    const Vec normalized = load(values + offset, lanes) / abs_max;
    squares += normalized * normalized;
  });
  return max(max(__builtin_sqrtf(reduce_add_lanes(squares)) / kMaxNorm, 1 / max_level) * abs_max, kMinScale);
}

// Returns NaN if a value is NaN, and otherwise infinity if a value is infinite.
OPWELD_INLINE float compute_scale(const float* values, int count, float max_level) {
  Vec maxima[2] = {}, squares[2] = {};
  for_vector_pairs(values, count, [&](int, Vec first, Vec second) OPWELD_INLINED {
    maxima[0] = max_vec(maxima[0], abs(first));
    maxima[1] = max_vec(maxima[1], abs(second));
    squares[0] += first * first;
    squares[1] += second * second;
  });
  const float abs_max = reduce_max_lanes(max_vec(maxima[0], maxima[1]));
  const float square_sum = reduce_add_lanes(squares[0] + squares[1]);
  if (__builtin_expect(square_sum < 1e-30f || square_sum == kInfinity, 0))
    return compute_extreme_scale(values, count, abs_max, max_level);
  return max(__builtin_sqrtf(square_sum) * (1 / kMaxNorm), abs_max * (1 / max_level));
}

// Stores the levels that `quantize` returns, and returns the sum of -a0 a1.
template <class Quantize>
OPWELD_INLINE int32_t store_levels(int32_t* target, const float* values, int count, Quantize quantize) {
  IntVec products{};
  for_vector_pairs(values, count, [&](int offset, Vec first, Vec second) OPWELD_INLINED {
    using LongVec = uint64_t __attribute__((vector_size(sizeof(Vec))));
    const IntVec pairs = pack_shorts(quantize(first), quantize(second));
    store(target + offset / 2, pairs);
    products -= multiply_pairs(pairs, (IntVec)((LongVec)pairs >> 32));
  });
  OPWELD_UNROLL
  for (int distance = kLanes / 2; distance > 1; distance /= 2)  // the odd lanes are zero
    products += (IntVec)shuffle((Vec)products, (Vec)products, make_lane_indices() ^ distance);
  return products[0];
}

// Every output of the row is infinite or NaN, so only the signs of the infinities matter.
[[gnu::noinline]] int32_t store_infinity_signs(int32_t* target, const float* values, int count) {
  return store_levels(target, values, count, [](Vec x) { return (x == -kInfinity) - (x == kInfinity); });
}

}  // namespace

template <Isa>
void quantize_int16_panel(int32_t* target, const float* weights, int64_t kc, int64_t width, Int16Method method) {
  for (int64_t k = 0; k < kc; k += kInt16GroupSize)
    for (int64_t column = 0; column < width; column += kLanes)
      quantize_columns(target + get_int16_panel_words(k, width) + column, weights + k * width + column,
                       min<int64_t>(kc - k, kInt16GroupSize), width, method);
}

template <Isa>
void dequantize_int16_panel(float* target, const int32_t* panel, int64_t kc, int64_t width) {
  for (int64_t first_k = 0; first_k < kc; first_k += kInt16GroupSize)
    for (int64_t column = 0; column < width; column += kLanes) {
      const int32_t* source = panel + get_int16_panel_words(first_k, width) + column;
      const Vec scale = (Vec)load(source);
      source += 2 * width;
      for (int64_t k = first_k; k < min(first_k + kInt16GroupSize, kc); k += 2, source += width) {
        store(target + k * width + column, to_floats(get_low_shorts(load(source))) * scale);
        if (k + 1 < kc) store(target + (k + 1) * width + column, to_floats(get_high_shorts(load(source))) * scale);
      }
    }
}

template <Isa>
void quantize_int16_rows(const GemmArgs& gemm, Int16Method method) {
  const float max_level = get_max_input_level(method);
  const int kc = gemm.kc;
  bool has_infinity = false;
  for (int64_t row = 0; row < gemm.rows; ++row) {
    const float* const values = get_block_row(gemm, row);
    const float* const next_values = get_block_row(gemm, min(row + 1, gemm.rows - 1));
    Int16Row& header = *reinterpret_cast<Int16Row*>(gemm.c + row * gemm.c_stride);
    // Two loops, so that the latencies of the groups' reductions overlap.
    for (int group = 0, k = 0; k < kc; ++group, k += kInt16GroupSize)
      header.scales[group] = compute_scale(values + k, min(kc - k, kInt16GroupSize), max_level);
    for (int group = 0, k = 0; k < kc; ++group, k += kInt16GroupSize) {
      int32_t* const target = reinterpret_cast<int32_t*>(&header + 1) + k / 2;
      const int count = min(kc - k, kInt16GroupSize);
      OPWELD_UNROLL
      for (int offset = 0; offset < kInt16GroupSize; offset += kCacheLine / sizeof(float))
        __builtin_prefetch(next_values + k + offset);
      if (header.scales[group] == kInfinity) {
        has_infinity = true;
        header.corrections[group] = store_infinity_signs(target, values + k, count);
        continue;
      }
      const float factor = 1 / header.scales[group];
      header.corrections[group] =
          store_levels(target, values + k, count, [=](Vec x) OPWELD_INLINED { return round_to_int(x * factor); });
    }
    header.has_infinity = has_infinity;
  }
}

OPWELD_INSTANTIATE(quantize_int16_panel);
OPWELD_INSTANTIATE(dequantize_int16_panel);
OPWELD_INSTANTIATE(quantize_int16_rows);

}  // namespace opweld::simd
