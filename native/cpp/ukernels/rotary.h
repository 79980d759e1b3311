// Rotary position embeddings.
#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

// Each pair (a, b) of a head becomes (a * cos - b * sin, b * cos + a * sin).
struct Rotation {
  int64_t head_size, pair_count;  // elements after the pairs are copied
  bool interleaved;               // a pair's elements are adjacent; otherwise they are pair_count apart
  bool per_pair;                  // the tables have one entry for each pair, not for each element
};

template <Isa>
void rotate_heads(const Rotation& rotation, int64_t head_count, float* target, int64_t target_stride, const float* x,
                  int64_t x_stride, const float* cos, int64_t cos_stride, const float* sin, int64_t sin_stride);

}  // namespace opweld::simd
