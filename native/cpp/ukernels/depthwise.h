// Depthwise convolution of pixels whose channels are contiguous.
#pragma once

#include "ukernels/epilogue.h"

namespace opweld::simd {

// The columns [first, last) of one output row.
struct DepthwiseRow {
  const float* const* rows;  // the input rows in the window, except those in the padding
  int64_t row_count, width, pixel_stride;
  int64_t kernel, stride, dilation, pad_begin;  // along the row
  const float* weights;                         // [vectors][rows][kernel][lanes], from the first of `rows` on
  int64_t weights_stride;                       // between vectors
  const float* bias;                            // in whole vectors
  int64_t channels, first, last;
  float* target;
  int64_t target_stride;
  Epilogue epilogue;
  const float* prefetch_address = nullptr;  // prefetched evenly during the call
  int64_t prefetch_floats = 0;
  int64_t offset = 0;  // of the first pixel in each of `rows`
};

template <Isa>
void convolve_depthwise(const DepthwiseRow& row);

}  // namespace opweld::simd
