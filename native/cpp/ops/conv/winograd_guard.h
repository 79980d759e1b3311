// Decides which tiles may use Winograd's convolution. Its error at any output of a tile is proportional to the tile's
// largest inputs, and must stay within 1e-4 of the image's median of sum(|x| * |w|) over a window: see
// docs/accuracy.md.
#pragma once

#include "ops/conv/layer.h"

namespace opweld {

class WinogradGuard {
 public:
  // `weights` are [filters, channels of a group, 3, 3].
  WinogradGuard(const Tensor& weights, int64_t groups);

  // A tile is safe if simd::transform_input, with these gains and its image's scale, returns at most 1.
  const float* gains() const { return gains_.data(); }
  std::vector<float> compute_scales(const ImageRows& input, const ConvGeometry& geometry) const;

 private:
  struct Sample {
    int64_t first_channel;
    std::vector<float> magnitudes;  // of one filter's weights, as [taps, channels]
  };

  float compute_sample_sum(const ImageRows& input, const ConvGeometry& geometry, int64_t image, int sample) const;

  int64_t channels_;
  std::vector<float> gains_;  // per input channel
  std::vector<Sample> samples_;
  int rank_;  // the sample of this rank is below the median
};

}  // namespace opweld
