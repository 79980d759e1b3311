// The masks that attention applies to its scaled scores before the softmax:
//   where(keep, scores + bias, dropped) + where(start <= key <= limit, mask, fill)
#pragma once

#include "runtime/kernel.h"
#include "runtime/range.h"

namespace opweld {

// Ascending token positions within one sequence.
struct TokenSpan {
  const int64_t* positions;  // null if the positions are consecutive from `first`
  int64_t first, count;

  int64_t operator[](int64_t index) const { return positions ? positions[index] : first + index; }
  TokenSpan slice(Range range) const {
    return {positions ? positions + range.first : nullptr, first + range.first, range.size()};
  }
  int64_t count_tokens_up_to(int64_t position) const;
};

struct Query {
  int64_t sequence, head, position;
};

class AttentionMasks {
 public:
  struct Constants {
    float fill, dropped;
    explicit Constants(const Attributes& attributes)
        : fill(attributes.real("fill", 0)), dropped(attributes.real("dropped", 0)) {}
  };
  static constexpr int kInputCount = 5;

  // Reads the optional inputs mask, limit, bias, keep and start, from index `first_input`.
  AttentionMasks(const Call& call, int first_input, Constants constants);

  // For a caller that reads only the keys within the bounds, so that the mask need not cover the rest of a cache's
  // `capacity`. Returns the number of keys up to the largest limit.
  int64_t restrict_to_bounds(int64_t capacity);
  // Broadcasts the scores' shape, [batch, heads, queries, keys], and the masks against each other.
  Dims broadcast_with(const Dims& scores);
  bool is_varying_along(int axis) const;

  float fill() const { return constants_.fill; }
  bool has_mask() const { return static_cast<bool>(mask_); }
  bool has_bounds() const { return limit_ || start_; }
  bool has_bias_or_keep() const { return bias_ || keep_; }
  // Whether adding get_bias_row() is equivalent to apply_bias_and_keep().
  bool has_contiguous_bias(const TokenSpan& keys) const {
    return bias_ && !keep_ && !keys.positions && bias_.strides[3] == 1;
  }
  const float* get_bias_row(const Query& query, const TokenSpan& keys) const;
  // `a` and `b` must belong to the same sequence.
  bool has_same_mask_row(const Query& a, const Query& b) const {
    return (a.position == b.position || mask_.strides[2] == 0) && (a.head == b.head || mask_.strides[1] == 0);
  }

  // Returns null without a mask. A non-contiguous row is gathered into `scratch`.
  const float* get_mask_row(const Query& query, const TokenSpan& keys, float* scratch) const;
  // The indices of the keys within the query's [start, limit].
  Range get_unmasked_range(const Query& query, const TokenSpan& keys) const;
  void apply_bias_and_keep(float* scores, const Query& query, const TokenSpan& keys) const;
  // Writes the result of masking zero scores to `sums`, and returns its maximum. `scratch` has keys.count elements.
  float compute_additive_mask(float* sums, const Query& query, const TokenSpan& keys, float* scratch) const;

 private:
  Tensor mask_, limit_, bias_, keep_, start_;
  Constants constants_;
};

}  // namespace opweld
