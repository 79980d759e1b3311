// im2col and col2im between a channels-last image and its patches, a dense [windows, window..., channels].
#pragma once

#include "ops/conv/window.h"

namespace opweld {

// Rearranges the weights of Conv to [groups, taps * channels per group, filters per group].
Tensor pack_by_taps(const Tensor& weights, int64_t groups, Lifetime lifetime);

// Returns the channels-last image of `shape` whose pixels are the dense `sums` plus the optional `bias`.
Tensor make_biased_image(Tensor sums, const Dims& shape, const Tensor& bias);

// Returns how many patches of `floats` elements stay in cache at once.
int64_t get_patches_per_chunk(int64_t floats);

// The positions in the images of `count` patches, which are numbered through the batch.
class Patches {
 public:
  // As for a transposed convolution, `geometry.input` counts the windows, and `geometry.output` is the image's size.
  Patches(const WindowGeometry& geometry, int64_t channels, int64_t first, int64_t count);

  void add_to(float* images, const float* patches) const;
  // Does not write the elements that are in the padding.
  void copy_from(const float* images, float* patches) const;

 private:
  // Floats that are contiguous in both the patches and the images.
  struct Segment {
    int64_t patch_offset, image_offset, length;
  };

  std::vector<Segment> segments_;
};

}  // namespace opweld
