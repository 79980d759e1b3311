#include "ops/attention/masks.h"

#include <cmath>

#include "runtime/copy.h"

namespace opweld {
namespace {

template <class T>
const T* get_query_row(const Tensor& tensor, const Query& query) {
  const Dims& strides = tensor.strides;
  return reinterpret_cast<const T*>(tensor.bytes) + query.sequence * strides[0] + query.head * strides[1] +
         query.position * strides[2];
}

}  // namespace

int64_t TokenSpan::count_tokens_up_to(int64_t position) const {
  if (positions) return std::upper_bound(positions, positions + count, position) - positions;
  return position < first ? 0 : std::min(position - first, count - 1) + 1;
}

AttentionMasks::AttentionMasks(const Call& call, int first_input, Constants constants)
    : mask_(call.optional(first_input)),
      limit_(call.optional(first_input + 1)),
      bias_(call.optional(first_input + 2)),
      keep_(call.optional(first_input + 3)),
      start_(call.optional(first_input + 4)),
      constants_(constants) {
  if (mask_) mask_.data<float>();
  if (bias_) bias_.data<float>();
  if (keep_) keep_.data<bool>();
  for (const Tensor* bound : {&limit_, &start_}) {
    if (*bound) bound->data<int64_t>();
    check(bound->rank() == 0 || bound->dims.back() == 1, "start and limit must have a last axis of size 1; got shape ",
          bound->dims);
  }
}

int64_t AttentionMasks::restrict_to_bounds(int64_t capacity) {
  if (!limit_) return capacity;
  const Tensor limits = to_dense(limit_);
  int64_t key_count = 0;
  for (int64_t index = 0, size = limits.size(); index < size; ++index)
    key_count = std::max(key_count, std::min(limits.data<int64_t>()[index], capacity - 1) + 1);
  if (mask_.rank() > 0 && mask_.dims.back() != 1) {
    check(mask_.dims.back() >= key_count, "the attention bias must have at least ", key_count,
          " columns, one per key; got shape ", mask_.dims);
    mask_.dims[mask_.rank() - 1] = capacity;
  }
  return key_count;
}

Dims AttentionMasks::broadcast_with(const Dims& scores) {
  Dims shape = scores;
  for (const Tensor* term : {&mask_, &limit_, &bias_, &keep_, &start_})
    if (*term) shape = broadcast_shapes(shape, term->dims);
  check(shape.size() == 4, "the masks must have a rank of at most 4; got shape ", shape);
  for (Tensor* term : {&mask_, &limit_, &bias_, &keep_, &start_})
    if (*term) *term = term->broadcast_to(shape);
  return shape;
}

bool AttentionMasks::is_varying_along(int axis) const {
  for (const Tensor* term : {&mask_, &limit_, &bias_, &keep_, &start_})
    if (*term && term->strides[axis] != 0) return true;
  return false;
}

const float* AttentionMasks::get_bias_row(const Query& query, const TokenSpan& keys) const {
  return get_query_row<float>(bias_, query) + keys.first;
}

const float* AttentionMasks::get_mask_row(const Query& query, const TokenSpan& keys, float* scratch) const {
  if (!mask_) return nullptr;
  const float* row = get_query_row<float>(mask_, query);
  if (!keys.positions && mask_.strides[3] == 1) return row + keys.first;
  for (int64_t key = 0; key < keys.count; ++key) scratch[key] = row[keys[key] * mask_.strides[3]];
  return scratch;
}

Range AttentionMasks::get_unmasked_range(const Query& query, const TokenSpan& keys) const {
  const int64_t last = limit_ ? keys.count_tokens_up_to(*get_query_row<int64_t>(limit_, query)) : keys.count;
  const int64_t start = start_ ? *get_query_row<int64_t>(start_, query) : 0;
  return {start > 0 ? std::min(keys.count_tokens_up_to(start - 1), last) : 0, last};
}

void AttentionMasks::apply_bias_and_keep(float* scores, const Query& query, const TokenSpan& keys) const {
  const auto update_scores = [&](const auto* row, int64_t stride, auto update) {
    if (!keys.positions && stride == 1)
      for (int64_t key = 0, count = keys.count, first = keys.first; key < count; ++key)
        scores[key] = update(scores[key], row[first + key]);
    else
      for (int64_t key = 0; key < keys.count; ++key) scores[key] = update(scores[key], row[keys[key] * stride]);
  };
  if (bias_)
    update_scores(get_query_row<float>(bias_, query), bias_.strides[3],
                  [](float score, float bias) { return score + bias; });
  if (keep_)
    update_scores(get_query_row<uint8_t>(keep_, query), keep_.strides[3],
                  [dropped = constants_.dropped](float score, uint8_t keeps) { return keeps ? score : dropped; });
}

float AttentionMasks::compute_additive_mask(float* sums, const Query& query, const TokenSpan& keys,
                                            float* scratch) const {
  std::fill_n(sums, keys.count, 0.0f);
  apply_bias_and_keep(sums, query, keys);
  const Range unmasked = get_unmasked_range(query, keys);
  const float fill = constants_.fill;
  for (int64_t key = 0; key < unmasked.first; ++key) sums[key] += fill;
  if (const float* mask = get_mask_row(query, keys.slice(unmasked), scratch))
    for (int64_t key = 0; key < unmasked.size(); ++key) sums[unmasked.first + key] += mask[key];
  for (int64_t key = unmasked.last, count = keys.count; key < count; ++key) sums[key] += fill;
  float lane_maxima[8];  // independent lanes, so that the compiler vectorizes the loop
  std::fill_n(lane_maxima, 8, -INFINITY);
  for (int64_t key = 0; key + 8 <= keys.count; key += 8)
    for (int lane = 0; lane < 8; ++lane) lane_maxima[lane] = std::max(lane_maxima[lane], sums[key + lane]);
  for (int64_t key = keys.count / 8 * 8; key < keys.count; ++key) lane_maxima[0] = std::max(lane_maxima[0], sums[key]);
  return *std::max_element(lane_maxima, lane_maxima + 8);
}

}  // namespace opweld
