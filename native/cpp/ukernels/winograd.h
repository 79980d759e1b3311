// The transforms of Winograd's F(2x2, 3x3) and F(4x4, 3x3), on pixels whose channels are contiguous.
#pragma once

#include "ukernels/epilogue.h"

namespace opweld::simd {

// F(4, 3) interpolates at 0, infinity, and plus and minus these, which have less rounding error than 1 and 2.
constexpr float kNearPoint = 0.625f, kFarPoint = 1.5f;

// A tile of size x size output pixels, or of (size + 2)² input pixels, and its (size + 2)² transformed points.
struct WinogradTile {
  int size;
  float* pixels;  // the top left pixel, which may be in the padding
  int64_t row_stride, pixel_stride, channels;
  int top, bottom, left, right;  // the bounds of the part inside the image
  float* points;                 // in whole vectors
  int64_t point_stride;
};

// Returns the sum over the channels of (gain * scale * the largest absolute input)², which is not finite if a transform
// could overflow.
template <Isa>
float transform_input(const WinogradTile& tile, const float* gains, float scale);

// The sum of |x| * weights.
template <Isa>
float sum_weighted_magnitudes(const float* x, const float* weights, int64_t count);

// `bias` is in whole vectors, or null. The addend's rows are `addend_row_stride` apart.
template <Isa>
void transform_output(const WinogradTile& tile, const float* bias, const Epilogue& epilogue, int64_t addend_row_stride);

// target = matrix * source * matrixᵀ for a [points, 3] matrix, where each element is `count` floats in whole vectors.
template <Isa>
void transform_filters(float* target, const float* source, int64_t count, const float* matrix, int points);

}  // namespace opweld::simd
