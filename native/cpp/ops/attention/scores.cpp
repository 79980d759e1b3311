#include "ops/attention/problem.h"
#include "runtime/parallel.h"
#include "runtime/scratch.h"

namespace opweld::attention {
namespace {

constexpr int64_t kDecodedRows = 32;

// Writes the scores of `rows`, which number the (query, head) pairs of one sequence and one group of heads.
void write_score_block(const Problem& problem, const Tensor& output, int64_t sequence, int64_t group, Range rows) {
  const TokenSpan all_keys{nullptr, 0, std::min(output.dims[3], problem.max_key_count)};
  const int64_t head_size = problem.q.head_size(), stride = round_up(all_keys.count, 16) + 16;
  const Scratch scratch((simd::kWeightRowOffset + 2 * rows.size()) * stride + (rows.size() + kDecodedRows) * head_size);
  float* const weights = scratch.data();
  float* const scores = weights + simd::kWeightRowOffset * stride;
  float* const mask_scratch = scores + rows.size() * stride;
  float* const query_rows = mask_scratch + rows.size() * stride;
  float* const decoded = query_rows + rows.size() * head_size;

  Query queries[kMaxBlockRows];
  Range row_keys[kMaxBlockRows], keys{all_keys.count, 0};
  for (int64_t row = 0; row < rows.size(); ++row) {
    const int64_t index = rows.first + row, head = group * problem.group_size + index % problem.group_size;
    queries[row] = {sequence, head, index / problem.group_size};
    std::copy_n(problem.q.get_row(sequence, head, queries[row].position), head_size, query_rows + row * head_size);
    row_keys[row] = problem.masks.get_unmasked_range(queries[row], all_keys);
    keys = {std::min(keys.first, row_keys[row].first), std::max(keys.last, row_keys[row].last)};
  }
  if (keys.size() <= 0) return;
  for (int64_t first = keys.first; first < keys.last; first += kDecodedRows)
    OPWELD_SIMD(compute_scores)(scores + first - keys.first, stride, query_rows, rows.size(),
                                problem.k.load_rows(sequence, problem.get_kv_head(problem.k, group),
                                                    {first, std::min(first + kDecodedRows, keys.last)}, decoded));

  const bool is_normalized = problem.config.score_stage == ScoreStage::after_softmax;
  simd::ScoreRow score_rows[kMaxBlockRows];
  float scale = 1;
  if (is_normalized)
    problem.compute_softmax(scores, stride, queries, rows.size(), all_keys.slice(keys), mask_scratch, score_rows);
  else
    scale = problem.apply_softcap(scores, stride, rows.size(), keys.size());
  for (int64_t row = 0; row < rows.size(); ++row) {
    const Query& query = queries[row];
    const Range range = row_keys[row];
    const float* const source = (is_normalized ? weights : scores) + row * stride + range.first - keys.first;
    float* const target =
        output.data<float>() +
        ((sequence * output.dims[1] + query.head) * output.dims[2] + query.position) * output.dims[3] + range.first;
    if (is_normalized)
      scale = problem.compute_output_scale(query, score_rows[row].max_score, score_rows[row].weight_sum);
    const float* const mask =
        is_normalized ? nullptr : problem.masks.get_mask_row(query, all_keys.slice(range), mask_scratch);
    for (int64_t key = 0; key < range.size(); ++key) target[key] = source[key] * scale + (mask ? mask[key] : 0);
  }
}

}  // namespace

void write_scores(const Problem& problem, const Tensor& output) {
  const int64_t row_count = problem.group_size * problem.max_query_count;
  const int64_t block_count = divide_up(row_count, kMaxBlockRows), group_count = problem.group_count();
  parallel_tasks(problem.batch_size * group_count * block_count, output.size() * problem.q.head_size() / 8,
                 [&](int64_t task, int) {
                   write_score_block(problem, output, task / block_count / group_count,
                                     task / block_count % group_count,
                                     Range{0, row_count}.part(task % block_count, block_count));
                 });
}

}  // namespace opweld::attention
