#include "ukernels/linear_attention.h"

#include "ukernels/vec.h"

namespace opweld::simd {
namespace {

constexpr int kStripVectors = 4;

// The state's columns are independent, so a strip of them stays in cache for all tokens.
template <int kVectors>
OPWELD_INLINE void run_strip(const LinearAttentionHead& head, int64_t column, int lanes) {
  const int64_t key_size = head.key_size, value_size = head.value_size;
  const float one = 1;
  const auto for_each_vector = [](auto body) OPWELD_INLINED {
    OPWELD_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) body(vector, vector * kLanes);
  };
  float* const state = head.state + column;
  for (int64_t row_offset = 0; row_offset < key_size * value_size; row_offset += value_size)
    for_each_vector([&](int, int offset) {
      store(state + row_offset + offset, head.past ? load(head.past + column + row_offset + offset, lanes) : Vec{},
            lanes);
    });
  for (int64_t token = 0; token < head.token_count; ++token) {
    const auto get_token = [&](const LinearAttentionHead::Operand& operand) {
      return operand.data + token * operand.stride;
    };
    const float *const key = get_token(head.keys), *const decay = head.decays.data ? get_token(head.decays) : &one;
    const int64_t stride = head.decay_stride;
    Vec update[kVectors], sums[kVectors] = {};
    for_each_vector(
        [&](int vector, int offset) { update[vector] = load(get_token(head.values) + column + offset, lanes); });
    if (head.betas.data) {
      for (int64_t row = 0; row < key_size; ++row)
        for_each_vector([&, factor = key[row] * decay[row * stride]](int vector, int offset) {
          sums[vector] += factor * load(state + row * value_size + offset, lanes);
        });
      for_each_vector(
          [&](int vector, int) { update[vector] = (update[vector] - sums[vector]) * *get_token(head.betas); });
    }
    for (int64_t index = 0; index < head.query_count; ++index) {
      const float* const query = get_token(head.queries) + index * key_size;
      for_each_vector([&](int vector, int) { sums[vector] = Vec{}; });
      for (int64_t row = 0; row < key_size; ++row)
        for_each_vector([&, row_decay = decay[row * stride], key_element = key[row], query_element = query[row]](
                            int vector, int offset) {
          Vec value = load(state + row * value_size + offset, lanes);
          if (index == 0)
            store(state + row * value_size + offset, value = value * row_decay + key_element * update[vector], lanes);
          sums[vector] += query_element * value;
        });
      float* const output = head.outputs + token * head.output_stride + index * value_size + column;
      for_each_vector([&](int vector, int offset) { store(output + offset, sums[vector] * head.scale, lanes); });
    }
  }
}

}  // namespace

template <Isa>
[[gnu::flatten]] void run_linear_attention(const LinearAttentionHead& arguments, int64_t first_column,
                                           int64_t end_column) {
  const LinearAttentionHead head = arguments;  // a local copy cannot alias the stores
  int64_t column = first_column;
  for (; column + kStripVectors * kLanes <= end_column; column += kStripVectors * kLanes)
    run_strip<kStripVectors>(head, column, kLanes);
  for (; column < end_column; column += kLanes) run_strip<1>(head, column, min<int64_t>(kLanes, end_column - column));
}

OPWELD_INSTANTIATE(run_linear_attention);

}  // namespace opweld::simd
