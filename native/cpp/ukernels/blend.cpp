#include "ukernels/blend.h"

#include "ukernels/tile.h"

namespace opweld::simd {
namespace {

constexpr int kMaxVectors = 4;
constexpr int64_t kPrefetchDistance = 1024;  // in floats; hides the store misses of a large output

// Computes kVectors vectors of channels from `first` on. The last one has `tail` lanes.
template <int kVectors>
OPWELD_INLINE void blend_pixel(const Blend& blend, int64_t pixel, int64_t first, int tail) {
  Vec sums[kVectors];
  const auto for_each = [&](auto visit) OPWELD_INLINED {
    OPWELD_UNROLL
    for (int index = 0; index < kVectors; ++index)
      visit(sums[index], first + index * kLanes, index == kVectors - 1 ? tail : kLanes);
  };
  // Adding to -0 changes nothing, so a plain copy is exact.
  for_each([&](Vec& sum, int64_t channel, int lanes) OPWELD_INLINED {
    sum = blend.base ? load(blend.base + pixel * blend.base_stride + channel, lanes) : splat(-0.0f);
  });
  for_each([&](Vec&, int64_t channel, int) OPWELD_INLINED {
    __builtin_prefetch(blend.target + pixel * blend.target_stride + channel + kPrefetchDistance, 1);
  });
  const BlendTap* const taps = blend.taps + pixel * blend.taps_stride;
  for (const BlendTap* tap = taps; tap < taps + blend.tap_count; ++tap) {
    const float* const source = blend.source + pixel * blend.source_stride + tap->offset;
    for_each([&](Vec& sum, int64_t channel, int lanes)
                 OPWELD_INLINED { sum += load(source + channel, lanes) * tap->weight; });
  }
  if (blend.scale)
    for_each([&](Vec& sum, int64_t channel, int lanes) OPWELD_INLINED {
      sum = sum * load(blend.scale + channel, lanes) + load(blend.shift + channel, lanes);
    });
  if (const float* addend = blend.epilogue.addend)
    for_each([&](Vec& sum, int64_t channel, int lanes)
                 OPWELD_INLINED { sum += load(addend + pixel * blend.epilogue.addend_stride + channel, lanes); });
  apply_activation<kVectors>(sums, blend.epilogue, first, tail);
  for_each([&](Vec& sum, int64_t channel, int lanes)
               OPWELD_INLINED { store(blend.target + pixel * blend.target_stride + channel, sum, lanes); });
}

// Each pixel has `blocked_channels` in full blocks, followed by kVectors vectors.
template <int kVectors = kMaxVectors>
void blend_row(const Blend& arguments, int64_t blocked_channels) {
  const int64_t remaining_channels = arguments.channels - blocked_channels;
  if constexpr (kVectors > 1)
    if (remaining_channels <= (kVectors - 1) * kLanes) return blend_row<kVectors - 1>(arguments, blocked_channels);
  const Blend blend = arguments;  // a local copy cannot alias the stores
  for (int64_t pixel = 0; pixel < blend.pixels; ++pixel) {
    for (int64_t first = 0; first < blocked_channels; first += kMaxVectors * kLanes)
      blend_pixel<kMaxVectors>(blend, pixel, first, kLanes);
    blend_pixel<kVectors>(blend, pixel, blocked_channels, remaining_channels - (kVectors - 1) * kLanes);
  }
}

}  // namespace

template <Isa>
void blend_pixels(const Blend& blend) {
  constexpr int64_t kBlock = kMaxVectors * kLanes;
  blend_row(blend, (blend.channels - 1) / kBlock * kBlock);
}

template <Isa>
void interleave_pixels(float* target, int64_t target_stride, const Operand& even, const Operand& odd, int64_t pixels,
                       int64_t channels) {
  const IntVec indices = make_lane_indices() / 2 + make_lane_indices() % 2 * kLanes;
  for (int64_t pixel = 0; pixel < pixels; ++pixel, target += target_stride)
    for_vectors(channels, [&](int64_t channel, int lanes) OPWELD_INLINED {
      const Vec a = load(even.data + pixel * even.row_stride + channel, lanes);
      const Vec b = load(odd.data + pixel * odd.row_stride + channel, lanes);
      store(target + 2 * channel, shuffle(a, b, indices), min(2 * lanes, kLanes));
      if (2 * lanes > kLanes)
        store(target + 2 * channel + kLanes, shuffle(a, b, indices + kLanes / 2), 2 * lanes - kLanes);
    });
}

OPWELD_INSTANTIATE(blend_pixels);
OPWELD_INSTANTIATE(interleave_pixels);

}  // namespace opweld::simd
