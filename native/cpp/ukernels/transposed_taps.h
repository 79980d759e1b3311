// The inner loop of a grouped ConvTranspose, on output pixels whose channels are contiguous.
#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

struct TransposedTap {
  int64_t input_offset;   // of the input pixel that the first output pixel reads
  int64_t weight_offset;  // of this tap's [k, filters] weights
};

// Output pixels that read the same taps, from consecutive input pixels:
//   output[pixel, filter] = bias[filter] + sum(input[tap, pixel, k_index, filter] * weights[tap, k_index, filter])
struct TransposedSegment {
  const TransposedTap* taps;
  int64_t tap_count, pixel_count, k, filters;
  const float* input;
  int64_t input_stride;  // between pixels
  bool is_broadcast;     // a pixel of the input is [k], shared by all filters, and not [k, filters]
  const float* weights;
  int64_t weight_stride;  // between consecutive k
  const float* bias;
  float* output;
  int64_t output_stride;
};

template <Isa>
void convolve_transposed_segment(const TransposedSegment& segment);

}  // namespace opweld::simd
