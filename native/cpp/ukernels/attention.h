// Attention's softmax, and its matmuls for few queries.
#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

// The addends of one query's scores: `bias`, then `mask` in [first, last) and the block's `fill` elsewhere.
// Each pointer is null either for all rows of a block or for none.
struct ScoreRow {
  const float *bias, *mask;
  int64_t first, last;
  float max_score, weight_sum;  // outputs: an approximate row maximum, and the sum of the weights
};

struct ScoreBlock {
  float* scores;  // each row must be writable up to a multiple of the vector length
  int64_t stride, rows, columns;
  float scale, fill;
  ScoreRow* score_rows;
};

constexpr int kWeightRowOffset = 12;  // rows whose scores stay intact in case their softmax is recomputed

// Computes exp(score * scale + masks - max_score), stored kWeightRowOffset rows before the scores. The caller divides
// the output by weight_sum, which is cheaper. A row of -inf gives zeros.
template <Isa>
void compute_softmax_weights(const ScoreBlock& block);

// Keys or values that are read once, without packing.
struct RowStream {
  const float* rows;
  int64_t stride, count, size;
  float* copy_target;                       // if set, receives a dense copy by non-temporal stores, which need a fence
  bool is_non_temporal = false;             // prefetch with the non-temporal hint
  const float* prefetch_address = nullptr;  // rows with the same stride and size that are read next
  bool is_cached = false;                   // the rows were just written, so nothing is prefetched or copied
};

// scores[query][key] = dot(queries[query], keys[key]). For few queries this is faster than transposing the keys.
// `queries` is dense, and each row of scores must be writable one vector past its end.
template <Isa>
void compute_scores(float* scores, int64_t stride, const float* queries, int64_t query_count, const RowStream& keys);

// outputs[query] += weights[query] @ values. `outputs` is dense.
template <Isa>
void accumulate_values(float* outputs, const float* weights, int64_t stride, int64_t query_count,
                       const RowStream& values);

// target[row] = source[row] * factors[row]. Without factors, a copy whose rows are padded with zeros to whole vectors.
template <Isa>
void scale_rows(float* target, int64_t target_stride, const float* source, int64_t source_stride, int64_t rows,
                int64_t columns, const float* factors);

// Returns NaN if any element is NaN.
template <Isa>
float find_max_magnitude(const float* source, int64_t stride, int64_t rows, int64_t columns);

}  // namespace opweld::simd
