// The operands of one attention call, and the softmax that its two kernels share.
#pragma once

#include "ops/attention/cache.h"
#include "ops/attention/masks.h"
#include "ops/tensor/row_list.h"
#include "ukernels/attention.h"

namespace opweld::attention {

constexpr int64_t kMaxBlockRows = 24;

// Which queries output zeros where the reference softmax outputs NaN.
enum class ZeroRows { none, any_nan, no_key };

// Which scores are the fourth output.
enum class ScoreStage { none, before_softmax, after_softmax };

struct Config {
  float scale, softcap;
  ZeroRows zero_rows;
  ScoreStage score_stage;
  AttentionMasks::Constants constants;
};

inline int64_t get_head_size(const Tensor& operand) { return operand.dims[3] * (operand.dtype == DType::u8 ? 2 : 1); }

// Queries, keys, values or the output: [batch, heads, tokens, head_size], with packed tokens if `rows` is set.
struct Operand {
  Tensor tensor;
  const RowList* rows;
  const CacheUpdate* pending_update = nullptr;  // if set, `tensor` is its present cache, which is not written yet
  Tensor scales = {};                           // [heads, 1, head_size], for a quantized cache

  // Only a dense cache may be encoded: as float16, bfloat16, int8, or pairs of int4 in uint8.
  bool is_encoded() const { return tensor.dtype != DType::f32; }
  int64_t head_count() const { return tensor.dims[1]; }
  int64_t head_size() const { return get_head_size(tensor); }
  int64_t stride() const { return tensor.strides[2]; }
  int64_t count_tokens(int64_t sequence) const {
    return rows ? rows->starts[sequence + 1] - rows->starts[sequence] : tensor.dims[2];
  }
  float* get_row(int64_t sequence, int64_t head, int64_t index) const {
    const int64_t start = rows ? rows->starts[sequence] * stride() : sequence * tensor.strides[0];
    return reinterpret_cast<float*>(tensor.bytes) + start + head * tensor.strides[1] + index * stride();
  }
  TokenSpan get_positions(int64_t sequence) const;
  // Returns the rows as float32. Encoded rows are decoded into `scratch`; others are not copied.
  simd::RowStream load_rows(int64_t sequence, int64_t head, Range tokens, float* scratch) const;
};

struct Problem {
  const Config& config;
  const AttentionMasks& masks;
  Operand q, k, v, output;
  int64_t batch_size, max_query_count, max_key_count;
  int64_t group_size;        // consecutive query heads that share a key head and a value head
  bool skips_out_of_bounds;  // keys outside a query's [start, limit] are ignored, even if they are NaN
  Tensor sinks;              // optional, [heads]: the logit of an additional key whose value is zero

  int64_t group_count() const { return output.head_count() / group_size; }
  int64_t get_kv_head(const Operand& operand, int64_t group_index) const {
    return group_index * operand.head_count() / group_count();
  }

  // Returns the factor by which the scores remain to be multiplied.
  float apply_softcap(float* scores, int64_t stride, int64_t row_count, int64_t key_count) const;
  // Converts scores to unnormalized weights, stored kWeightRowOffset rows before them, and sets `score_rows`.
  // `mask_scratch` is as large as the scores. A row whose weight_sum is NaN is zeroed; the sum propagates the NaN.
  void compute_softmax(float* scores, int64_t stride, const Query* queries, int64_t row_count, const TokenSpan& keys,
                       float* mask_scratch, simd::ScoreRow* score_rows) const;
  // The factor that normalizes a query's weighted sum of values.
  float compute_output_scale(const Query& query, float max_score, float weight_sum) const;
};

// Multiplies one block of queries at a time by the transposed keys, so memory is linear in the sequence length.
void run_blocked_attention(const Problem& problem);

// For few queries. Reads each key and value once per group of heads, and copies it to the present cache in the same
// pass. The keys are split among threads.
void run_decode_attention(const Problem& problem);

// Writes the scores of the keys within each query's bounds to the dense `output`. The cache must be up to date.
void write_scores(const Problem& problem, const Tensor& output);

}  // namespace opweld::attention
