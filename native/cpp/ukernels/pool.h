// Pooling of pixels whose channels are contiguous.
#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

enum class PixelFold { max, sum, max_uint8, max_int8 };

// target[channel] = the fold of base[offsets[tap]][channel] over the taps, for `pixels` pixels. Strides count elements.
struct PixelRun {
  PixelFold fold;
  void* target;
  const void* base;
  const int64_t* offsets;
  int64_t taps, channels, pixels, source_stride;
  float divisor = 1;  // of a sum
  bool has_stride_two =
      false;  // for floats: base is read at every second channel, and up to two vectors beyond the last
};

template <Isa>
void fold_pixels(const PixelRun& run);

// sums[column] += the sum over the rows of x, or with `centers`, of (x - centers[column])².
template <Isa>
void sum_columns(float* sums, const float* x, int64_t row_stride, int64_t rows, int64_t columns, const float* centers);

}  // namespace opweld::simd
