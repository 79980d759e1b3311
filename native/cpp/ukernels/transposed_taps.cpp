#include "ukernels/transposed_taps.h"

#include "ukernels/vec.h"

namespace opweld::simd {
namespace {

// Computes kPixels pixels of kVectors vectors. `lanes` is under kLanes only where kVectors is 1.
template <bool kIsBroadcast, int kPixels, int kVectors>
OPWELD_INLINE void compute_tile(const TransposedSegment& segment, int64_t first_pixel, int64_t filter, int lanes) {
  const int64_t input_stride = segment.input_stride, filters = segment.filters;
  Vec sums[kPixels * kVectors];
  OPWELD_UNROLL
  for (int index = 0; index < kPixels * kVectors; ++index)
    sums[index] = load(segment.bias + filter + index % kVectors * kLanes, lanes);
  for (const TransposedTap* tap = segment.taps; tap < segment.taps + segment.tap_count; ++tap) {
    const float* input = segment.input + tap->input_offset + first_pixel * input_stride + (kIsBroadcast ? 0 : filter);
    const float* weight_row = segment.weights + tap->weight_offset + filter;
    for (int64_t k = segment.k; k > 0; --k, input += kIsBroadcast ? 1 : filters, weight_row += segment.weight_stride) {
      Vec weights[kVectors];
      OPWELD_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) weights[vector] = load(weight_row + vector * kLanes, lanes);
      OPWELD_UNROLL
      for (int index = 0; index < kPixels * kVectors; ++index) {
        const float* const pixel = input + index / kVectors * input_stride;
        sums[index] +=
            weights[index % kVectors] * (kIsBroadcast ? splat(*pixel) : load(pixel + index % kVectors * kLanes, lanes));
      }
    }
  }
  OPWELD_UNROLL
  for (int index = 0; index < kPixels * kVectors; ++index)
    store(
        segment.output + (first_pixel + index / kVectors) * segment.output_stride + filter + index % kVectors * kLanes,
        sums[index], lanes);
}

// Computes the filters from `filter` on. A last tile that would be partial overlaps the previous one.
template <bool kIsBroadcast, int kPixels, int kVectors>
OPWELD_INLINE void compute_tiles(const TransposedSegment& segment, int64_t filter) {
  const auto compute_pixels = [&](auto compute) OPWELD_INLINED {
    for (int64_t pixel = 0; pixel < segment.pixel_count; pixel += kPixels)
      compute(min(pixel, segment.pixel_count - kPixels));
  };
  for (; filter + kVectors * kLanes <= segment.filters; filter += kVectors * kLanes)
    compute_pixels([&](int64_t pixel) OPWELD_INLINED {
      compute_tile<kIsBroadcast, kPixels, kVectors>(segment, pixel, filter, kLanes);
    });
  if constexpr (kVectors > 1)
    compute_tiles<kIsBroadcast, kPixels, kVectors / 2>(segment, filter);
  else if (filter < segment.filters)
    compute_pixels([&](int64_t pixel) OPWELD_INLINED {
      compute_tile<kIsBroadcast, kPixels, 1>(segment, pixel, filter, segment.filters - filter);
    });
}

template <bool kIsBroadcast>
void compute_segment(const TransposedSegment segment) {
  if (segment.pixel_count >= 6) return compute_tiles<kIsBroadcast, 6, 2>(segment, 0);
  if (segment.pixel_count >= 2) return compute_tiles<kIsBroadcast, 2, 4>(segment, 0);
  compute_tiles<kIsBroadcast, 1, 4>(segment, 0);
}

}  // namespace

template <Isa>
void convolve_transposed_segment(const TransposedSegment& segment) {
  segment.is_broadcast ? compute_segment<true>(segment) : compute_segment<false>(segment);
}

OPWELD_INSTANTIATE(convolve_transposed_segment);

}  // namespace opweld::simd
