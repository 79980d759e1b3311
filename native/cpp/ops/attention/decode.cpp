#include <array>
#include <cmath>

#include "ops/attention/problem.h"
#include "runtime/cpu.h"
#include "runtime/parallel.h"
#include "runtime/scratch.h"
#include "runtime/session_threads.h"

namespace opweld::attention {
namespace {

constexpr int64_t kMinTileKeys = 16, kMaxTileKeys = 512;
constexpr int64_t kDecodedRows = 32;  // rows of an encoded cache that are converted to float32 at once
constexpr int kStreamCount = 3;       // the past cache, the new tokens, and the operand's own tensor

using Streams = std::array<simd::RowStream, kStreamCount>;

// The queries of one sequence and one group of heads. Each row is a (head, query) pair.
class HeadGroup {
 public:
  HeadGroup(const Problem& problem, int64_t index)
      : problem_(problem),
        sequence_(index / problem.group_count()),
        group_(index % problem.group_count()),
        queries_(problem.q.get_positions(sequence_)),
        keys_(problem.k.get_positions(sequence_)) {}

  int64_t row_count() const { return problem_.group_size * queries_.count; }
  Query get_query(int64_t row) const { return {sequence_, get_head(row), queries_[row % queries_.count]}; }
  float* get_row(const Operand& operand, int64_t row) const {
    return operand.get_row(sequence_, get_head(row), row % queries_.count);
  }

  // Other masked keys are read, because proving that they have no effect costs as much as using them.
  Range get_key_range() const {
    if (!problem_.skips_out_of_bounds) return {0, keys_.count};
    Range keys{keys_.count, 0};
    for (int64_t row = 0; row < row_count(); ++row) {
      const Range row_keys = problem_.masks.get_unmasked_range(get_query(row), keys_);
      keys = {std::min(keys.first, row_keys.first), std::max(keys.last, row_keys.last)};
    }
    return keys.size() > 0 ? keys : Range{0, 0};
  }

  // Computes each row's weighted sum of values, maximum score and weight sum over one tile of the keys.
  void run_tile(int64_t tile, int64_t tile_count, float* sums, float* max_scores, float* weight_sums) const {
    const Range key_range = get_key_range(), keys = key_range.part(tile, tile_count);
    for (const Operand* operand : {&problem_.k, &problem_.v})
      for (const Range skipped : {Range{0, key_range.first}, Range{key_range.last, keys_.count}})
        if (operand->pending_update && skipped.size())
          operand->pending_update->write_rows(sequence_, group_, skipped.part(tile, tile_count));

    const int64_t row_count = this->row_count(), head_size = problem_.q.head_size(),
                  stride = round_up(keys.size(), 16) + 16;
    const Scratch scratch(simd::kWeightRowOffset * stride + row_count * (2 * stride + head_size));
    float *const weights = scratch.data(), *const scores = weights + simd::kWeightRowOffset * stride,
                 *const mask_scratch = scores + row_count * stride;
    float* const queries = mask_scratch + row_count * stride;
    for (int64_t row = 0; row < row_count; ++row)
      std::copy_n(get_row(problem_.q, row), head_size, queries + row * head_size);
    const Streams key_streams = make_streams(problem_.k, keys), value_streams = make_streams(problem_.v, keys);
    for_each_stream(problem_.k, keys, key_streams, &value_streams, [&](int64_t first, const simd::RowStream& stream) {
      OPWELD_SIMD(compute_scores)(scores + first, stride, queries, row_count, stream);
    });
    for (int64_t first = 0; first < row_count; first += kMaxBlockRows) {
      const int64_t block_rows = std::min(kMaxBlockRows, row_count - first);
      Query block_queries[kMaxBlockRows];
      simd::ScoreRow score_rows[kMaxBlockRows];
      for (int64_t row = 0; row < block_rows; ++row) block_queries[row] = get_query(first + row);
      problem_.compute_softmax(scores + first * stride, stride, block_queries, block_rows, keys_.slice(keys),
                               mask_scratch, score_rows);
      for (int64_t row = 0; row < block_rows; ++row) {
        max_scores[first + row] = score_rows[row].max_score;
        weight_sums[first + row] = score_rows[row].weight_sum;
      }
    }
    std::fill_n(sums, row_count * problem_.v.head_size(), 0.0f);
    for_each_stream(problem_.v, keys, value_streams, nullptr, [&](int64_t first, const simd::RowStream& stream) {
      OPWELD_SIMD(accumulate_values)(sums, weights + first, stride, row_count, stream);
    });
#ifdef OPWELD_X86
    __builtin_ia32_sfence();
#endif
  }

 private:
  int64_t get_head(int64_t row) const { return group_ * problem_.group_size + row / queries_.count; }

  // The sources of `keys`, in order. Also writes the present cache's padding within that range.
  Streams make_streams(const Operand& operand, Range keys) const {
    Streams streams{};
    if (operand.is_encoded()) return streams;
    simd::RowStream* next = streams.data();
    if (const CacheUpdate* cache = operand.pending_update) {
      cache->for_each_segment(sequence_, group_, keys, [&](const CacheUpdate::Segment& segment) {
        *next++ = {reinterpret_cast<const float*>(segment.source),
                   segment.stride,
                   segment.rows.size(),
                   operand.head_size(),
                   reinterpret_cast<float*>(segment.target),
                   segment.target && get_hardware_config().has_non_temporal_prefetch};
        keys.first = segment.rows.last;
      });
      if (keys.size()) cache->write_rows(sequence_, group_, keys);
    }
    *next = operand.load_rows(sequence_, problem_.get_kv_head(operand, group_), keys, nullptr);
    return streams;
  }

  // Calls visit(offset within `keys`, float32 rows) in order. `next_streams`, if not null, are prefetched meanwhile.
  template <class Visit>
  void for_each_stream(const Operand& operand, Range keys, const Streams& streams, const Streams* next_streams,
                       Visit visit) const {
    if (operand.is_encoded()) {
      const Scratch decoded(kDecodedRows * operand.head_size());
      for (int64_t first = keys.first; first < keys.last; first += kDecodedRows)
        visit(first - keys.first,
              operand.load_rows(sequence_, problem_.get_kv_head(operand, group_),
                                {first, std::min(first + kDecodedRows, keys.last)}, decoded.data()));
      return;
    }
    for (int64_t index = 0, offset = 0; index < kStreamCount; offset += streams[index++].count) {
      simd::RowStream stream = streams[index];
      if (next_streams && stream.stride == (*next_streams)[index].stride)
        stream.prefetch_address = (*next_streams)[index].rows;
      if (stream.count) visit(offset, stream);
    }
  }

  const Problem& problem_;
  const int64_t sequence_, group_;
  const TokenSpan queries_, keys_;
};

}  // namespace

void run_decode_attention(const Problem& problem) {
  const int64_t head_group_count = problem.batch_size * problem.group_count(), value_size = problem.v.head_size();
  int64_t key_count = 0;
  for (int64_t index = 0; index < head_group_count; index += problem.group_count())
    key_count = std::max(key_count, HeadGroup(problem, index).get_key_range().size());
  const int64_t row_count = problem.group_size * problem.max_query_count;
  // Each element of a key or value is read from memory once, and multiplied by every row.
  const int64_t work = head_group_count * key_count * (problem.q.head_size() + value_size) * (row_count + 8) / 8;
  // The merge of a tile costs about as much as one item. The tile boundaries affect rounding.
  const int64_t tile_count =
      choose_tile_count(choose_session_thread_count(work), head_group_count,
                        {divide_up(key_count, kMinTileKeys), 1, divide_up(key_count, kMaxTileKeys)});

  const int64_t stride = round_up(row_count * (value_size + 2), 16);
  const Scratch partial_results(Dims{head_group_count, tile_count, stride}.product());
  const auto get_sums = [&](int64_t task) { return partial_results.data() + task * stride; };
  const auto get_max_scores = [&](int64_t task) { return get_sums(task) + row_count * value_size; };
  const auto get_weight_sums = [&](int64_t task) { return get_max_scores(task) + row_count; };
  const auto merge_tiles = [&](const HeadGroup& head_group, Range tasks) {
    for (int64_t row = 0; row < head_group.row_count(); ++row) {
      float max_score = -INFINITY, weight_sum = 0;
      for (int64_t task = tasks.first; task < tasks.last; ++task)
        max_score = std::max(max_score, get_max_scores(task)[row]);
      for (int64_t task = tasks.first; task < tasks.last; ++task) {
        float& tile_scale = get_max_scores(task)[row];
        tile_scale = tile_scale == max_score ? 1 : std::exp(tile_scale - max_score);
        weight_sum += tile_scale * get_weight_sums(task)[row];
      }
      const float factor = problem.compute_output_scale(head_group.get_query(row), max_score, weight_sum);
      float* const output = head_group.get_row(problem.output, row);
      std::fill_n(output, value_size, 0.0f);
      for (int64_t task = tasks.first; task < tasks.last; ++task) {
        const float weight = get_max_scores(task)[row] * factor, *const sum = get_sums(task) + row * value_size;
        for (int64_t column = 0; column < value_size; ++column) output[column] += weight * sum[column];
      }
    }
  };
  // The thread that finishes a group's last tile merges the group, which saves a second barrier.
  std::vector<std::atomic<int64_t>> finished_tile_counts(head_group_count);
  parallel_tasks(head_group_count * tile_count, work, [&](int64_t task, int) {
    const int64_t index = task / tile_count;
    const HeadGroup head_group(problem, index);
    head_group.run_tile(task % tile_count, tile_count, get_sums(task), get_max_scores(task), get_weight_sums(task));
    if (++finished_tile_counts[index] == tile_count)
      merge_tiles(head_group, {index * tile_count, (index + 1) * tile_count});
  });
}

}  // namespace opweld::attention
