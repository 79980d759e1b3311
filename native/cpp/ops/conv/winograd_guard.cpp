#include "ops/conv/winograd_guard.h"

#include <cfloat>
#include <cmath>
#include <numeric>

#include "runtime/copy.h"
#include "ukernels/winograd.h"

namespace opweld {
namespace {

constexpr double kTolerance = 1e-4;
// The worst error of F(4, 3), in units of 2^-24 and of the Euclidean norm over the channels of (largest input * norm of
// the nine weights). The second term is for sums over the channels that grow steadily, and not as a random walk.
constexpr double kRandomError = 100, kDriftError = 4;
constexpr float kUnderflowGain = 0x1p-100f;  // the error of a transformed weight that is flushed to zero
constexpr int kSamples = 32;

struct FilterStatistics {
  double norm, error;
};

FilterStatistics measure_filter(const float* weights, int64_t channels, float* channel_norms) {
  double sums[9] = {}, squares = 0, drift = 0;
  for (int64_t channel = 0; channel < channels; ++channel, weights += 9) {
    double channel_squares = 0, prefix_squares = 0;
    for (int tap = 0; tap < 9; ++tap) {
      channel_squares += double(weights[tap]) * weights[tap];
      sums[tap] += weights[tap];
      prefix_squares += sums[tap] * sums[tap];
    }
    channel_norms[channel] = std::sqrt(channel_squares);
    squares += channel_squares;
    drift = std::max(drift, prefix_squares);
  }
  return {std::sqrt(squares), squares > 0 ? kRandomError + kDriftError * std::sqrt(channels * drift / squares) : 0};
}

}  // namespace

WinogradGuard::WinogradGuard(const Tensor& source_weights, int64_t groups)
    : channels_(source_weights.dims[1]), gains_(groups * channels_, kUnderflowGain) {
  const Tensor weights = copy_to_dense(source_weights);
  const int64_t filters = weights.dims[0];
  const auto get_filter = [&](int64_t index) { return weights.data<float>() + index * channels_ * 9; };
  const auto get_first_channel = [&](int64_t index) { return index / (filters / groups) * channels_; };
  std::vector<FilterStatistics> statistics(filters);
  std::vector<float> norms(filters * channels_);
  parallel_for(filters, weights.size(), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index)
      statistics[index] = measure_filter(get_filter(index), channels_, &norms[index * channels_]);
  });
  for (int64_t index = 0; index < filters; ++index) {
    const float relative_error = statistics[index].error * 0x1p-24 / kTolerance;
    float* const gains = &gains_[get_first_channel(index)];
    for (int64_t channel = 0; channel < channels_; ++channel)
      gains[channel] = std::max(gains[channel], norms[index * channels_ + channel] * relative_error);
  }

  // Filters with a negligible norm count as below the median. The samples cover the others evenly, by norm.
  std::vector<int64_t> order(filters);
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return statistics[a].norm < statistics[b].norm; });
  int64_t negligible_count = 0;
  while (negligible_count < filters * 13 / 32 &&
         statistics[order[negligible_count]].norm < statistics[order[filters / 2]].norm / 16)
    ++negligible_count;
  const double median_quantile = (filters / 2.0 - negligible_count) / (filters - negligible_count);
  rank_ =
      std::max(kSamples * median_quantile - 3.3 * std::sqrt(kSamples * median_quantile * (1 - median_quantile)), 0.0);
  for (int sample = 0; sample < kSamples; ++sample) {
    const int64_t index = order[negligible_count + (filters - negligible_count) * sample / kSamples];
    std::vector<float>& magnitudes =
        samples_.emplace_back(Sample{get_first_channel(index), std::vector<float>(9 * channels_)}).magnitudes;
    for (int64_t k = 0; k < 9 * channels_; ++k) magnitudes[k % 9 * channels_ + k / 9] = std::abs(get_filter(index)[k]);
  }
}

float WinogradGuard::compute_sample_sum(const ImageRows& input, const ConvGeometry& geometry, int64_t image,
                                        int sample) const {
  const WindowAxis &height = geometry.height, &width = geometry.width;
  // The R2 low-discrepancy sequence covers a rectangle evenly, and aligns with no grid.
  const auto get_position = [=](uint32_t increment, const WindowAxis& axis) {
    return int64_t(uint64_t(uint32_t(increment * (sample + 1u))) * axis.output >> 32) - axis.pad_begin;
  };
  const int64_t top = get_position(0xc13fa9a9, height), left = get_position(0x91e10da5, width);
  float sum = 0;
  for (int tap = 0; tap < 9; ++tap)
    if (const int64_t y = top + tap / 3, x = left + tap % 3; y >= 0 && y < height.input && x >= 0 && x < width.input)
      sum += OPWELD_SIMD(sum_weighted_magnitudes)(
          input.get_row(image, y) + x * input.pixel_stride + samples_[sample].first_channel,
          &samples_[sample].magnitudes[tap * channels_], channels_);
  return std::isfinite(sum) ? sum : 0;
}

std::vector<float> WinogradGuard::compute_scales(const ImageRows& input, const ConvGeometry& geometry) const {
  constexpr int64_t kWorkPerTap = 64;  // a call and its first cache misses
  std::vector<float> sums(geometry.shape[0] * kSamples), scales;
  parallel_for(sums.size(), sums.size() * 9 * (channels_ + kWorkPerTap), [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index)
      sums[index] = compute_sample_sum(input, geometry, index / kSamples, index % kSamples);
  });
  for (auto first = sums.begin(); first != sums.end(); first += kSamples) {
    std::nth_element(first, first + rank_, first + kSamples);
    // Outside this range, products of transformed values could overflow or underflow.
    scales.push_back(first[rank_] < 0x1p-100f ? FLT_MAX : 1 / std::min(first[rank_], 0x1p100f));
  }
  return scales;
}

}  // namespace opweld
