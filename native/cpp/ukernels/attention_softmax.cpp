#include "ukernels/attention.h"
#include "ukernels/functions.h"
#include "ukernels/lane_sums.h"

namespace opweld::simd {
namespace {

constexpr float kMaxEstimate = 64, kMaxWeightSum = 1 << 24;

// 2^x, with subnormals flushed to zero. For x > 64, the result is only guaranteed to be at least 2^64.
OPWELD_INLINE Vec exp2_flush_to_zero(Vec x) {
#ifdef __AVX512F__
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC);
  return x < -125.0f ? Vec{} : compute_exp2(x - fraction, fraction);
#else
  return x < -125.0f ? Vec{} : exp2_normal(clamp(x, -125.0f, 64.0f));
#endif
}

// One query's scores. Without kHasAddends, it has neither a bias nor a mask.
template <bool kHasAddends>
class SoftmaxRow {
 public:
  OPWELD_INLINE SoftmaxRow(const ScoreBlock& block, int64_t row)
      : block_(block), row_(block.score_rows[row]), scores_(block.scores + row * block.stride) {}

  // Estimates the row maximum from the first and last unmasked scores, which saves a pass. For a small estimate, the
  // scale, masks and shift combine into one multiply-add with little rounding error.
  // Returns the per-lane sums of the weights, or zeros if the estimate is too large.
  OPWELD_INLINE Vec compute_with_estimated_max(float& max_score) const {
    max_score =
        row_.first < row_.last ? max(load_masked_score(row_.first), load_masked_score(row_.last - 1)) : kInfinity;
    if (!(max_score > -kMaxEstimate && max_score < kMaxEstimate)) return Vec{};
    const float factor = block_.scale * kLog2E, shift = -max_score * kLog2E;
    return store_weights([&](int64_t offset, int lanes) OPWELD_INLINED {
      if (!kHasAddends && is_in_bounds(offset, lanes)) return load(scores_ + offset, lanes) * factor + shift;
      const Vec addend = kHasAddends && row_.bias ? load_mask(offset, lanes) + load(row_.bias + offset, lanes)
                                                  : load_mask(offset, lanes);
      return load(scores_ + offset, lanes) * factor + (addend * kLog2E + shift);
    });
  }

  OPWELD_INLINE Vec compute_with_exact_max(float& max_score) const {
    Vec lane_maxima = splat(-kInfinity);
    for_vectors(block_.columns, [&](int64_t offset, int lanes) OPWELD_INLINED {
      lane_maxima = max_vec(lane_maxima, load_masked_score(offset, lanes));
    });
    max_score = reduce_max_lanes(lane_maxima);
    const float shift = max_score == -kInfinity ? 0 : max_score;
    return store_weights([&](int64_t offset, int lanes)
                             OPWELD_INLINED { return (load_masked_score(offset, lanes) - shift) * kLog2E; });
  }

 private:
  OPWELD_INLINE bool is_in_bounds(int64_t offset, int lanes) const {
    return offset >= row_.first && offset + lanes <= row_.last;
  }

  OPWELD_INLINE Vec load_mask(int64_t offset, int lanes) const {
    const Vec addend = kHasAddends && row_.mask ? load(row_.mask + offset, lanes) : Vec{};
    if (is_in_bounds(offset, lanes)) return addend;
    const auto get_lanes_before = [&](int64_t key) OPWELD_INLINED {
      return make_lane_indices() < int(min<int64_t>(max<int64_t>(key - offset, 0), kLanes));
    };
    return get_lanes_before(row_.last) & ~get_lanes_before(row_.first) ? addend : splat(block_.fill);
  }

  OPWELD_INLINE Vec load_masked_score(int64_t offset, int lanes) const {
    Vec score = load(scores_ + offset, lanes) * block_.scale;
    if (kHasAddends && row_.bias) score += load(row_.bias + offset, lanes);
    return fill_tail_lanes(score + load_mask(offset, lanes), lanes, -kInfinity);
  }
  OPWELD_INLINE float load_masked_score(int64_t key) const {
    const float score = scores_[key] * block_.scale;
    return kHasAddends ? score + (row_.bias ? row_.bias[key] : 0) + (row_.mask ? row_.mask[key] : 0) : score;
  }

  template <class Exponent>
  OPWELD_INLINE Vec store_weights(Exponent exponent) const {
    Vec weight_sums{};
    for_vectors(block_.columns, [&](int64_t offset, int lanes) OPWELD_INLINED {
      const Vec weight = exp2_flush_to_zero(fill_tail_lanes(exponent(offset, lanes), lanes, -kInfinity));
      store(scores_ - kWeightRowOffset * block_.stride + offset, weight);
      weight_sums += weight;
    });
    return weight_sums;
  }

  const ScoreBlock& block_;
  const ScoreRow row_;
  float* const scores_;
};

// Reduces several rows' sums together, which hides the latency of the reduction for short rows.
template <bool kHasAddends>
[[gnu::flatten]] void compute_softmax_rows(const ScoreBlock block) {
  constexpr int kBatchRows = kLanes < kWeightRowOffset ? kLanes : kWeightRowOffset;
  for (int64_t first = 0; first < block.rows; first += kBatchRows) {
    const int row_count = min<int64_t>(kBatchRows, block.rows - first);
    ScoreRow* const score_rows = block.score_rows + first;
    Vec lane_sums[kLanes];
    OPWELD_UNROLL
    for (int row = 0; row < kLanes; ++row) lane_sums[row] = Vec{};
    for (int row = 0; row < row_count; ++row)
      lane_sums[row] =
          SoftmaxRow<kHasAddends>(block, first + row).compute_with_estimated_max(score_rows[row].max_score);
    const Vec weight_sums = reduce_add_each(lane_sums);
    for (int row = 0; row < row_count; ++row) {
      const bool is_estimate_valid = weight_sums[row] > 0.5f && weight_sums[row] < kMaxWeightSum;
      score_rows[row].weight_sum =
          is_estimate_valid
              ? weight_sums[row]
              : reduce_add_lanes(
                    SoftmaxRow<kHasAddends>(block, first + row).compute_with_exact_max(score_rows[row].max_score));
    }
  }
}

}  // namespace

template <Isa>
void compute_softmax_weights(const ScoreBlock& block) {
  block.rows && (block.score_rows->bias || block.score_rows->mask) ? compute_softmax_rows<true>(block)
                                                                   : compute_softmax_rows<false>(block);
}

OPWELD_INSTANTIATE(compute_softmax_weights);

}  // namespace opweld::simd
