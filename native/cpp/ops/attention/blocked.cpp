#include <cmath>
#include <optional>

#include "ops/attention/problem.h"
#include "runtime/parallel.h"
#include "runtime/scratch.h"
#include "runtime/session_threads.h"
#include "ukernels/gemm.h"
#include "ukernels/transpose.h"

namespace opweld::attention {
namespace {

// A key with mask <= kMaskedThreshold and score < kMaxScore has zero softmax weight if the row maximum exceeds
// kMinRowMax.
constexpr float kMaskedThreshold = -1e30f, kMaxScore = 1e29f, kMinRowMax = -1e28f;
constexpr int64_t kValueBlockRows = 128;  // stay in L1 for a block of queries

// Longer sequences get small tiles, so that work stealing evens out the cost of a causal mask.
constexpr int64_t kMaxUntiledQueries = 16 * kMaxBlockRows;

// One thread's state: its scratch memory, and the packed keys and values of the current head group.
class BlockedAttention {
 public:
  explicit BlockedAttention(const Problem& problem)
      : problem_(problem),
        head_size_(problem_.q.head_size()),
        lane_count_(get_lane_count(active_isa())),
        packed_value_stride_(round_up(problem_.v.head_size(), lane_count_)),
        nr_(simd::get_nr(active_isa())),
        key_capacity_(round_up(problem_.max_key_count, std::max<int64_t>(nr_, 32)) + 16),
        scratch_(Dims{key_capacity_, head_size_ + packed_value_stride_ + 2 * kMaxBlockRows + simd::kWeightRowOffset}
                     .product() +
                 nr_ * std::max(head_size_, packed_value_stride_)),
        scores_(scratch_.data() + simd::kWeightRowOffset * key_capacity_),
        mask_scratch_(scores_ + kMaxBlockRows * key_capacity_),
        packed_keys_(mask_scratch_ + kMaxBlockRows * key_capacity_),
        packed_values_(packed_keys_ + head_size_ * key_capacity_),
        decoded_panel_(packed_values_ + packed_value_stride_ * key_capacity_) {}

  void run(int64_t sequence, int64_t group, Range queries) {
    if (sequence != sequence_ || group != group_) select_head_group(sequence, group);
    const int64_t block_count = divide_up(queries.size(), kMaxBlockRows);
    const int64_t block_rows = block_count ? round_up(divide_up(queries.size(), block_count), simd::kMaxMr) : 1;
    for (int64_t first = queries.first; first < queries.last; first += block_rows)
      for (int64_t head = group * problem_.group_size; head < (group + 1) * problem_.group_size; ++head) {
        row_count_ = std::min(block_rows, queries.last - first);
        for (int64_t row = 0; row < row_count_; ++row) block_queries_[row] = {sequence, head, queries_[first + row]};
        query_rows_ = problem_.q.get_row(sequence, head, first);
        Range keys = find_unmasked_keys();
        const bool is_speculative = keys.size() < keys_.count && !problem_.skips_out_of_bounds;
        if (!is_speculative)
          compute_softmax(keys);
        else if (!can_skip_masked_keys(keys) || !compute_softmax(keys))
          compute_softmax(keys = {0, keys_.count});
        multiply_values(keys, problem_.output.get_row(sequence, head, first));
      }
  }

 private:
  void select_head_group(int64_t sequence, int64_t group) {
    sequence_ = sequence;
    group_ = group;
    queries_ = problem_.q.get_positions(sequence);
    keys_ = problem_.k.get_positions(sequence);
    key_head_ = problem_.get_kv_head(problem_.k, group);
    value_head_ = problem_.get_kv_head(problem_.v, group);
    packs_values_ = problem_.v.is_encoded() || packed_value_stride_ != problem_.v.head_size() ||
                    (problem_.v.stride() != packed_value_stride_ && queries_.count > 2 * kMaxBlockRows);
    packed_range_ = {0, 0};
    max_key_magnitude_.reset();
  }

  // Excludes the leading and trailing keys that are masked for every query of the block.
  Range find_unmasked_keys() {
    const AttentionMasks& masks = problem_.masks;
    const Range all_keys{0, keys_.count};
    if (masks.has_bounds() ? masks.fill() > kMaskedThreshold : !masks.has_mask()) return all_keys;
    Range bounded = masks.has_bounds() ? Range{all_keys.last, 0} : all_keys;
    for (int64_t row = 0; masks.has_bounds() && row < row_count_; ++row)
      if (const Range row_keys = masks.get_unmasked_range(block_queries_[row], keys_); row_keys.size() > 0)
        bounded = {std::min(bounded.first, row_keys.first), std::max(bounded.last, row_keys.last)};
    if (bounded.size() <= 0) return {0, 0};
    const bool reads_mask = masks.has_mask() && !problem_.skips_out_of_bounds;
    Range unmasked = reads_mask ? Range{bounded.size(), 0} : Range{0, bounded.size()};
    for (int64_t row = 0; reads_mask && row < row_count_; ++row) {
      if (row && masks.has_same_mask_row(block_queries_[row], block_queries_[0])) break;
      const float* mask = masks.get_mask_row(block_queries_[row], keys_.slice(bounded), mask_scratch_);
      int64_t begin = 0, end = bounded.size();
      while (begin < unmasked.first && mask[begin] <= kMaskedThreshold) ++begin;
      while (end > unmasked.last && mask[end - 1] <= kMaskedThreshold) --end;
      unmasked = {begin, end};
    }
    if (unmasked.size() <= 0) return {0, 0};
    return {(bounded.first + unmasked.first) / lane_count_ * lane_count_, bounded.first + unmasked.last};
  }

  // A masked key affects the output if it or its value is not finite, or if its score cancels the mask.
  bool can_skip_masked_keys(Range keys) {
    const auto get_max_magnitude = OPWELD_SIMD(find_max_magnitude);
    if (!max_key_magnitude_) {
      const auto scan_operand = [&](const Operand& operand, int64_t head) {
        return get_max_magnitude(operand.get_row(sequence_, head, 0), operand.stride(), keys_.count,
                                 operand.head_size());
      };
      max_key_magnitude_ =
          std::isfinite(scan_operand(problem_.v, value_head_)) ? scan_operand(problem_.k, key_head_) : NAN;
    }
    const float score_bound =
        get_max_magnitude(query_rows_, problem_.q.stride(), row_count_, head_size_) * *max_key_magnitude_ * head_size_;
    if (!(score_bound * std::abs(problem_.config.scale) < kMaxScore)) return false;
    for (int64_t row = 0; problem_.masks.has_bias_or_keep() && row < row_count_; ++row)
      for (const Range skipped : {Range{0, keys.first}, Range{keys.last, keys_.count}}) {
        std::fill_n(scores_, skipped.size(), 0.0f);
        problem_.masks.apply_bias_and_keep(scores_, block_queries_[row], keys_.slice(skipped));
        int exceeds_bound = 0;
        for (int64_t key = 0, count = skipped.size(); key < count; ++key) exceeds_bound |= !(scores_[key] < kMaxScore);
        if (exceeds_bound) return false;
      }
    return true;
  }

  // Packs the panels of `keys` that earlier blocks have not packed.
  void pack_panels(Range keys) {
    const int64_t first_key = keys.first / nr_ * nr_;
    if (first_key < packed_range_.first || first_key > packed_range_.last) packed_range_ = {first_key, first_key};
    for (; packed_range_.last < keys.last; packed_range_.last += nr_) {
      const Range panel{packed_range_.last, std::min(packed_range_.last + nr_, keys_.count)};
      const simd::RowStream key_rows = problem_.k.load_rows(sequence_, key_head_, panel, decoded_panel_);
      OPWELD_SIMD(pack_transposed)(packed_keys_ + panel.first * head_size_, nr_, key_rows.rows, key_rows.stride,
                                   head_size_, panel.size());
      if (!packs_values_) continue;
      const simd::RowStream value_rows = problem_.v.load_rows(sequence_, value_head_, panel, decoded_panel_);
      OPWELD_SIMD(scale_rows)(packed_values_ + panel.first * packed_value_stride_, packed_value_stride_,
                              value_rows.rows, value_rows.stride, panel.size(), value_rows.size, nullptr);
    }
  }

  // Returns whether every row maximum exceeds kMinRowMax.
  bool compute_softmax(Range keys) {
    pack_panels(keys);
    score_stride_ = round_up(keys.size(), 32) + 16;  // an odd number of cache lines avoids set conflicts
    for (int64_t first = keys.first, last; first < keys.last; first = last) {
      const int64_t panel = first / nr_ * nr_;
      last = std::min(panel + nr_, keys.last);
      OPWELD_SIMD(multiply_panel)({row_count_, head_size_, static_cast<int>(last - first), query_rows_,
                                   problem_.q.stride(), packed_keys_ + panel * head_size_ + first - panel, nr_,
                                   scores_ + first - keys.first, score_stride_});
    }
    problem_.compute_softmax(scores_, score_stride_, block_queries_, row_count_, keys_.slice(keys), mask_scratch_,
                             score_rows_);
    return std::all_of(score_rows_, score_rows_ + row_count_,
                       [](const simd::ScoreRow& row) { return row.max_score > kMinRowMax; });
  }

  void multiply_values(Range keys, float* output) {
    const int64_t value_size = problem_.v.head_size(),
                  stride = packs_values_ ? packed_value_stride_ : problem_.v.stride();
    const float* values =
        (packs_values_ ? packed_values_ : problem_.v.get_row(sequence_, value_head_, 0)) + keys.first * stride;
    const int64_t block_count = std::max<int64_t>(keys.size() / kValueBlockRows, 1);
    for (int64_t block = 0; block < block_count; ++block)
      for (int64_t column = 0; column < value_size; column += nr_) {
        const Range part = Range{0, keys.size()}.part(block, block_count);
        simd::GemmArgs panel{row_count_,
                             part.size(),
                             static_cast<int>(std::min(nr_, value_size - column)),
                             scores_ - simd::kWeightRowOffset * score_stride_ + part.first,
                             score_stride_,
                             values + part.first * stride + column,
                             stride,
                             output + column,
                             problem_.output.stride()};
        panel.accumulate = block > 0;
        OPWELD_SIMD(multiply_panel)(panel);
      }
    float factors[kMaxBlockRows];
    for (int64_t row = 0; row < row_count_; ++row)
      factors[row] =
          problem_.compute_output_scale(block_queries_[row], score_rows_[row].max_score, score_rows_[row].weight_sum);
    OPWELD_SIMD(scale_rows)(output, problem_.output.stride(), output, problem_.output.stride(), row_count_, value_size,
                            factors);
  }

  const Problem& problem_;
  const int64_t head_size_, lane_count_, packed_value_stride_, nr_, key_capacity_;
  const Scratch scratch_;
  float *const scores_, *const mask_scratch_, *const packed_keys_, *const packed_values_, *const decoded_panel_;

  int64_t sequence_ = -1, group_ = -1;
  TokenSpan queries_{}, keys_{};
  int64_t key_head_ = 0, value_head_ = 0;
  bool packs_values_ = false;
  Range packed_range_{};
  std::optional<float> max_key_magnitude_;  // NaN if a value is not finite

  int64_t row_count_ = 0, score_stride_ = 0;
  const float* query_rows_ = nullptr;
  Query block_queries_[kMaxBlockRows];
  simd::ScoreRow score_rows_[kMaxBlockRows];
};

}  // namespace

void run_blocked_attention(const Problem& problem) {
  const int64_t group_count = problem.group_count(), head_group_count = problem.batch_size * group_count;
  // Per query: two matmuls and an exponential for each key, and a fixed cost for its masks and its normalization.
  const int64_t query_work = problem.max_key_count * (problem.q.head_size() + problem.v.head_size() + 16) / 16 + 96;
  const int64_t packing_work = problem.max_key_count * problem.q.head_size();
  const int64_t work = problem.output.tensor.dims.slice(0, 3).product() * query_work + head_group_count * packing_work;
  // An item is kMaxMr queries of each head in a group. Every thread that works on a group packs its keys again.
  const TiledAxis query_axis{
      divide_up(problem.max_query_count, simd::kMaxMr),
      double(packing_work) / (simd::kMaxMr * problem.group_size * query_work),
      problem.max_query_count > kMaxUntiledQueries ? divide_up(problem.max_query_count, 2 * kMaxBlockRows) : 1};
  // A block's key range, and so its rounding, depends on the tile boundaries.
  const int64_t tile_count = choose_tile_count(choose_session_thread_count(work), head_group_count, query_axis);
  parallel_queues(head_group_count * tile_count, work, [&](TaskQueue& queue) {
    BlockedAttention attention(problem);
    for (int64_t task; queue.pop_task(task);) {
      const int64_t sequence = task / tile_count / group_count, query_count = problem.q.count_tokens(sequence);
      const Range items = Range{0, divide_up(query_count, simd::kMaxMr)}.part(task % tile_count, tile_count);
      attention.run(sequence, task / tile_count % group_count,
                    {items.first * simd::kMaxMr, std::min(items.last * simd::kMaxMr, query_count)});
    }
  });
}

}  // namespace opweld::attention
