// Conversions between contiguous floats and 8-bit or 16-bit integers.
#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

// real = (integer - zero) * scale
struct Quantization {
  const float *scales, *zeros;
  bool is_per_element;  // otherwise there is one scale and one zero point
  bool is_signed = false;
  int element_size = 1;
};

// Always includes zero, and excludes NaN.
struct Range {
  float low = 0, high = 0;
  bool has_nan = false;
};

template <Isa>
void update_range(Range& range, const float* source, int64_t count);

// A NaN becomes the lowest value of an 8-bit type, and 0 in a 16-bit type.
template <Isa>
void quantize_row(void* target, const float* source, int64_t count, const Quantization& quantization);

template <Isa>
void dequantize_row(float* target, const void* source, int64_t count, const Quantization& quantization);

}  // namespace opweld::simd
