// The recurrence of ONNX's LinearAttention.
#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

// One head of one sequence. For each token: state = decay * state; state += key x beta (value - key @ state), or
// key x value without betas; then result = scale * query @ state for each of its queries.
struct LinearAttentionHead {
  // The first token's elements, and the stride between tokens.
  struct Operand {
    const float* data;
    int64_t stride;
  };

  int64_t token_count, key_size, value_size;  // the state is [key_size, value_size]
  int64_t query_count;                        // per token; the queries are contiguous, and so are their outputs
  Operand queries, keys, values;
  Operand decays, betas;  // either may be null
  int64_t decay_stride;   // 0 if all rows of the state share one factor
  float scale;
  const float* past;  // null for zeros
  float *state, *outputs;
  int64_t output_stride;
};

// Computes the columns [first_column, end_column) of the state and of the outputs.
template <Isa>
void run_linear_attention(const LinearAttentionHead& head, int64_t first_column, int64_t end_column);

}  // namespace opweld::simd
