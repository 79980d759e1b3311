// Weighted sums of pixels whose channels are contiguous: what a Resize, a Concat or a sum of maps does to one row.
#pragma once

#include "ukernels/epilogue.h"

namespace opweld::simd {

struct BlendTap {
  int64_t offset;
  float weight;
};

// target = epilogue((base + the sum over the taps of weight * source[offset]) * scale + shift), pixel by pixel.
// Strides are in elements per pixel.
struct Blend {
  int64_t pixels, channels;
  float* target;
  int64_t target_stride;
  const float* source;
  int64_t source_stride;
  const BlendTap* taps;
  int64_t tap_count, taps_stride;
  const float* base = nullptr;
  int64_t base_stride = 0;
  const float *scale = nullptr, *shift = nullptr;  // per channel; both or neither
  Epilogue epilogue = {};
};

template <Isa>
void blend_pixels(const Blend& blend);

// Interleaves the channels of two pixels: target[2 * i] = even[i], and target[2 * i + 1] = odd[i].
template <Isa>
void interleave_pixels(float* target, int64_t target_stride, const Operand& even, const Operand& odd, int64_t pixels,
                       int64_t channels);

}  // namespace opweld::simd
