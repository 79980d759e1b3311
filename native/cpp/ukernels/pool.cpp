#include "ukernels/pool.h"

#include "ukernels/vec.h"

namespace opweld::simd {
namespace {

// kTaps is the compile-time tap count, or 0 to use run.taps.
template <int kTaps, class Combine>
[[gnu::flatten]] void fold_floats(const PixelRun run, float start, Combine combine) {
  float* target = static_cast<float*>(run.target);
  const float* source = static_cast<const float*>(run.base);
  int64_t local_offsets[kTaps + 1];
  for (int tap = 0; tap < kTaps; ++tap) local_offsets[tap] = run.offsets[tap];
  const int64_t *offsets = kTaps ? local_offsets : run.offsets, taps = kTaps ? kTaps : run.taps;
  const auto fold = [&](int64_t offset, int lanes) {
    Vec result = splat(start);
    for (int64_t tap = 0; tap < taps; ++tap) result = combine(result, load(source + offsets[tap] + offset, lanes));
    return result;
  };
  for (int64_t pixel = 0; pixel < run.pixels; ++pixel, target += run.channels, source += run.source_stride)
    for_vectors(run.channels, [&](int64_t offset, int lanes) {
      const Vec result = run.has_stride_two ? shuffle(fold(2 * offset, kLanes), fold(2 * offset + kLanes, kLanes),
                                                      make_lane_indices() * 2)
                                            : fold(offset, lanes);
      store(target + offset, run.divisor == 1 ? result : result / run.divisor, lanes);
    });
}

template <class Combine>
void fold_floats(const PixelRun& run, float start, Combine combine) {
  if (run.taps == 2) return fold_floats<2>(run, start, combine);
  if (run.taps == 3) return fold_floats<3>(run, start, combine);
  if (run.taps == 4) return fold_floats<4>(run, start, combine);
  if (run.taps == 9) return fold_floats<9>(run, start, combine);
  fold_floats<0>(run, start, combine);
}

template <class T>
void compute_byte_maxima(const PixelRun run, T lowest) {
  T* __restrict target = static_cast<T*>(run.target);
  const T* source = static_cast<const T*>(run.base);
  for (int64_t pixel = 0; pixel < run.pixels; ++pixel, target += run.channels, source += run.source_stride) {
    for (int64_t offset = 0; offset < run.channels; ++offset) target[offset] = lowest;
    for (int64_t tap = 0; tap < run.taps; ++tap) {
      const T* __restrict input = source + run.offsets[tap];
      for (int64_t offset = 0; offset < run.channels; ++offset) target[offset] = max(target[offset], input[offset]);
    }
  }
}

template <class Term>
void add_columns(float* sums, const float* x, int64_t row_stride, int64_t rows, int64_t columns, Term term) {
  constexpr int kAccumulatorCount = 4;
  constexpr int64_t kRowBlock = 64;  // stays in cache across the columns, and bounds the rounding error
  for (int64_t first = 0; first < rows; first += kRowBlock)
    for_vectors(columns, [&](int64_t offset, int lanes) {
      Vec accumulators[kAccumulatorCount] = {};
      const int64_t end = min(rows, first + kRowBlock);
      int64_t row = first;
      for (; row + kAccumulatorCount <= end; row += kAccumulatorCount) {
        OPWELD_UNROLL
        for (int index = 0; index < kAccumulatorCount; ++index)
          accumulators[index] += term(load(x + (row + index) * row_stride + offset, lanes), offset, lanes);
      }
      for (; row < end; ++row) accumulators[0] += term(load(x + row * row_stride + offset, lanes), offset, lanes);
      store(sums + offset,
            load(sums + offset, lanes) + ((accumulators[0] + accumulators[1]) + (accumulators[2] + accumulators[3])),
            lanes);
    });
}

}  // namespace

template <Isa>
void fold_pixels(const PixelRun& run) {
  switch (run.fold) {
    case PixelFold::max: return fold_floats(run, -kInfinity, [](Vec a, Vec b) { return max_vec(a, b); });
    case PixelFold::sum: return fold_floats(run, 0.0f, [](Vec a, Vec b) { return a + b; });
    case PixelFold::max_uint8: return compute_byte_maxima<uint8_t>(run, 0);
    case PixelFold::max_int8: return compute_byte_maxima<int8_t>(run, INT8_MIN);
  }
}

template <Isa>
void sum_columns(float* sums, const float* x, int64_t row_stride, int64_t rows, int64_t columns, const float* centers) {
  if (!centers) return add_columns(sums, x, row_stride, rows, columns, [](Vec value, int64_t, int) { return value; });
  add_columns(sums, x, row_stride, rows, columns, [=](Vec value, int64_t offset, int lanes) {
    const Vec deviation = value - load(centers + offset, lanes);
    return deviation * deviation;
  });
}

OPWELD_INSTANTIATE(fold_pixels);
OPWELD_INSTANTIATE(sum_columns);

}  // namespace opweld::simd
