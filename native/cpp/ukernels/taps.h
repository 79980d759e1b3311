#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

struct Tap {
  int64_t pixel;
  float weight;
};

// The taps along one axis of an image, whose pixels are `stride` floats apart.
struct Taps {
  const Tap* items;
  int count;
  int64_t stride;
};

// For each channel, computes the weighted sum of the pixels at all pairs of a row tap and a column tap.
template <Isa>
void sum_taps(float* target, const float* image, int64_t channels, int64_t channel_stride, const Taps& rows,
              const Taps& columns);

// A window of [height, width] weights, which are `stride` apart.
struct Filter {
  const float* weights;
  int64_t stride, height, width;
  float bias;
};

// Convolves a padded plane, whose rows are readable in whole vectors. `target` is dense.
template <Isa>
void filter_plane(const Filter& filter, float* target, const float* source, int64_t stride, int64_t rows,
                  int64_t columns);

// Resamples the middle axis of [outer, length, inner]. Each of `size` outputs reads `count` inputs; `count` is even.
struct Interpolation {
  int64_t length, inner, size, count;
  const int64_t* indices;  // [size, count]
  const float* weights;
};

// Computes the rows [begin, end) of `target`, viewed as [outer * size, inner].
template <Isa>
void resample_rows(const Interpolation& table, float* target, const float* source, int64_t begin, int64_t end);

// The same for inner == 1, on `outer` whole lines.
template <Isa>
void resample_lines(const Interpolation& table, float* target, const float* source, int64_t outer);

}  // namespace opweld::simd
