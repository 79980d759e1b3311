// Samples an image at fractional coordinates.
#pragma once

#include "ops/conv/window.h"
#include "runtime/copy.h"
#include "ukernels/taps.h"

namespace opweld {

// A batch of images or volumes, as [count, spatial..., channels].
struct Image {
  Tensor pixels;
  int64_t channels;

  // Copies the input to channels-last if `read_count` pixel reads amortize the copy.
  Image(const Tensor& input, int spatial_rank, double read_count) {
    check(input.rank() == spatial_rank + 2, "the input must have rank ", spatial_rank + 2, "; got shape ", input.dims);
    pixels = input.transposed(get_channels_last_order(input.rank()));
    channels = input.dims[1];
    if (read_count * 4 > pixels.dims.slice(0, spatial_rank + 1).product()) pixels = to_dense_rows(pixels);
  }

  int64_t size(int axis) const { return pixels.dims[1 + axis]; }
  simd::Taps make_taps(int axis, const simd::Tap* taps, int count) const {
    return {taps, count, pixels.strides[1 + axis]};
  }

  void sum_pixels(float* output, int64_t batch_index, const simd::Taps& rows, const simd::Taps& columns) const {
    sum_taps(output, pixels.data<float>() + batch_index * pixels.strides[0], channels, pixels.strides.back(), rows,
             columns);
  }

  decltype(&simd::sum_taps<Isa::baseline>) sum_taps = OPWELD_SIMD(sum_taps);
};

// Writes the linear interpolation taps of `coordinate` that are in [0, size), and returns their count (0 to 2).
inline int compute_linear_taps(simd::Tap* taps, float coordinate, int64_t size, float weight = 1) {
  if (!(coordinate > -1 && coordinate < size)) return 0;
  const int64_t low = coordinate < 0 ? -1 : static_cast<int64_t>(coordinate);
  int count = 0;
  if (low >= 0 && low < size) taps[count++] = {low, (1 - (coordinate - low)) * weight};
  if (low + 1 < size) taps[count++] = {low + 1, (coordinate - low) * weight};
  return count;
}

}  // namespace opweld
