#include "ops/attention/problem.h"

#include <cmath>
#include <utility>

#include "ukernels/half.h"
#include "ukernels/kv_cache.h"
#include "ukernels/map.h"

namespace opweld::attention {
namespace {

void map_scores(simd::MapKind kind, float alpha, float* scores, int64_t stride, int64_t row_count, int64_t key_count) {
  if (key_count)
    OPWELD_SIMD(map_tile)({kind, alpha, 0}, scores, stride, {scores, stride, false}, {}, row_count, key_count);
}

}  // namespace

TokenSpan Operand::get_positions(int64_t sequence) const {
  const int64_t length = count_tokens(sequence);
  if (!rows || length == 0) return {nullptr, 0, length};
  const int64_t* positions = &rows->positions[rows->starts[sequence]];
  return {positions[length - 1] - positions[0] == length - 1 ? nullptr : positions, positions[0], length};
}

simd::RowStream Operand::load_rows(int64_t sequence, int64_t head, Range tokens, float* scratch) const {
  const int64_t size = head_size();
  if (!is_encoded()) return {get_row(sequence, head, tokens.first), stride(), tokens.size(), size};
  const int64_t first_row = (sequence * head_count() + head) * tensor.dims[2] + tokens.first;
  const char* const source = tensor.bytes + first_row * tensor.dims[3] * get_element_size(tensor.dtype);
  if (scales)
    OPWELD_SIMD(dequantize_cache_rows)(scratch, reinterpret_cast<const uint8_t*>(source), tokens.size(), size,
                                       scales.data<float>() + head * size, tensor.dtype == DType::u8);
  else
    OPWELD_SIMD(convert_half_to_float)(scratch, reinterpret_cast<const uint16_t*>(source), tokens.size() * size,
                                       tensor.dtype == DType::bf16);
  simd::RowStream decoded{scratch, size, tokens.size(), size};
  decoded.is_cached = true;
  return decoded;
}

float Problem::apply_softcap(float* scores, int64_t stride, int64_t row_count, int64_t key_count) const {
  if (config.softcap == 0) return config.scale;
  map_scores(simd::MapKind::linear, config.scale / config.softcap, scores, stride, row_count, key_count);
  map_scores(simd::MapKind::tanh, 0, scores, stride, row_count, key_count);
  return config.softcap;
}

void Problem::compute_softmax(float* scores, int64_t stride, const Query* queries, int64_t row_count,
                              const TokenSpan& keys, float* mask_scratch, simd::ScoreRow* score_rows) const {
  float scale = apply_softcap(scores, stride, row_count, keys.count);
  const bool adds_bias = masks.has_contiguous_bias(keys), modifies_scores = masks.has_bias_or_keep() && !adds_bias;
  if (modifies_scores && scale != 1)
    map_scores(simd::MapKind::linear, std::exchange(scale, 1.0f), scores, stride, row_count, keys.count);
  const bool has_mask = masks.has_mask(), has_bounds = masks.has_bounds();
  for (int64_t row = 0; row < row_count; ++row) {
    const Query& query = queries[row];
    if (modifies_scores) masks.apply_bias_and_keep(scores + row * stride, query, keys);
    const Range unmasked = has_bounds ? masks.get_unmasked_range(query, keys) : Range{0, keys.count};
    score_rows[row] = {adds_bias ? masks.get_bias_row(query, keys) : nullptr, nullptr, unmasked.first, unmasked.last};
    if (has_mask)
      score_rows[row].mask = row && masks.has_same_mask_row(query, queries[row - 1])
                                 ? score_rows[row - 1].mask
                                 : masks.get_mask_row(query, keys, mask_scratch + row * stride);
  }
  OPWELD_SIMD(compute_softmax_weights)({scores, stride, row_count, keys.count, scale, masks.fill(), score_rows});
  for (int64_t row = 0; row < row_count; ++row)
    if (std::isnan(score_rows[row].weight_sum))
      std::fill_n(scores + (row - simd::kWeightRowOffset) * stride, keys.count, 0.0f);
}

float Problem::compute_output_scale(const Query& query, float max_score, float weight_sum) const {
  if (weight_sum > 0)
    return 1 / (sinks ? weight_sum + std::exp(sinks.data<float>()[query.head] - max_score) : weight_sum);
  const TokenSpan keys = k.get_positions(query.sequence);
  bool is_zero = keys.count == 0 || config.zero_rows == ZeroRows::any_nan;
  if (!is_zero && config.zero_rows == ZeroRows::no_key && max_score == -INFINITY) {
    std::vector<float> sums(2 * keys.count);  // scores of NaN also give max_score == -inf, so test the masks
    masks.compute_additive_mask(sums.data(), query, keys, sums.data() + keys.count);
    is_zero = weight_sum == 0 || std::count(sums.data(), sums.data() + keys.count, -INFINITY) == keys.count;
  }
  return is_zero ? 0 : NAN;
}

}  // namespace opweld::attention
