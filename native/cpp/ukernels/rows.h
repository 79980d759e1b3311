// Functions of one contiguous row of floats.
#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

template <Isa>
void compute_row_softmax(float* target, const float* source, int64_t count, bool is_log);

// Above this ratio of squared mean to variance, the mean's rounding error is significant and is corrected.
constexpr float kMaxSquaredMeanRatio = 256;

struct Normalization {
  int64_t count;
  float epsilon;
  bool subtracts_mean;        // true for LayerNorm, false for RMSNorm
  const float *scale, *bias;  // the bias may be null
};

// `target` may alias `source`.
template <Isa>
void normalize_row(const Normalization& normalization, float* target, const float* source);

template <Isa>
float sum_row(const float* source, int64_t count);

// The sum of (source - center)².
template <Isa>
float sum_squares(const float* source, int64_t count, float center);

// target /= divisors
template <Isa>
void divide_row(float* target, const float* divisors, int64_t count);

// target += source
template <Isa>
void add_row(float* target, const float* source, int64_t count);

}  // namespace opweld::simd
