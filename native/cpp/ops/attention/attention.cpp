// softmax(masks(q * k' * scale)) * v. opweld_native.attention describes the inputs and attributes.
#include <cmath>
#include <numeric>
#include <optional>

#include "ops/attention/problem.h"
#include "runtime/copy.h"

namespace opweld::attention {
namespace {

constexpr int64_t kMaxDecodeQueries = 4;  // for more queries, transposing the keys is faster

enum Input {
  kQ,
  kK,
  kV,
  kMasks,
  kQueryRows = kMasks + AttentionMasks::kInputCount,
  kKeyRows,
  kPastK,
  kPastV,
  kPastLengths,
  kLength,
  kKeyScales,
  kValueScales,
  kShiftsBefore,
  kShiftsAfter,
  kCapacity,
  kSinks
};

// [batch, heads, tokens] before packing.
Dims get_unpacked_dims(const Tensor& operand, const std::optional<RowList>& rows) {
  check(operand.rank() == 4, "q, k and v must have shape [batch, heads, tokens, head_size]; got ", operand.dims);
  if (!rows) return operand.dims.slice(0, 3);
  check(operand.dims[0] == 1 && operand.dims[2] == rows->size(), "a packed operand must have shape [1, heads, ",
        rows->size(), ", head_size]; got ", operand.dims);
  return {rows->batch, operand.dims[1], rows->tokens};
}

Operand make_operand(const Tensor& operand, const std::optional<RowList>& rows, int64_t batch_size, int64_t head_count,
                     int64_t tokens) {
  if (rows)
    check(rows->batch == batch_size && rows->tokens == tokens,
          "packed rows cannot be broadcast: expected a row mask of shape [", batch_size, ", ", tokens, "]; got [",
          rows->batch, ", ", rows->tokens, "]");
  const Dims shape{rows ? 1 : batch_size, head_count, rows ? rows->size() : tokens, operand.dims[3]};
  const bool is_usable = operand.dims == shape && operand.strides[3] == 1;
  return {is_usable ? operand : to_dense_rows(operand).broadcast_to(shape), rows ? &*rows : nullptr};
}

// Returns the scales of a quantized cache as [heads, 1, head_size], or an omitted tensor for a floating-point operand.
Tensor load_scales(const Tensor& operand, const Tensor& scales, bool may_be_encoded) {
  const DType dtype = operand.dtype;
  const bool is_supported =
      scales ? dtype == DType::i8 || dtype == DType::u8 : dtype == DType::f16 || dtype == DType::bf16;
  check((dtype == DType::f32 && !scales) || (may_be_encoded && is_supported),
        "k and v must be float32, or a cache with past lengths and bounds that is float16, bfloat16, or int8 or uint8 "
        "with scales; got ",
        dtype, scales ? " with scales" : " without scales");
  return scales ? to_dense(scales.broadcast_to({operand.dims[1], 1, get_head_size(operand)})) : Tensor();
}

int64_t get_max_token_count(const Operand& operand, int64_t batch_size) {
  int64_t max_count = 0;
  for (int64_t sequence = 0; sequence < batch_size; ++sequence)
    max_count = std::max(max_count, operand.count_tokens(sequence));
  return max_count;
}

void run_attention(const Config& config, Call& call) {
  std::optional<RowList> query_rows, key_rows;
  if (call.has(kQueryRows)) query_rows.emplace(to_dense(call.input(kQueryRows)));
  if (call.has(kKeyRows)) key_rows.emplace(to_dense(call.input(kKeyRows)));
  std::optional<CacheUpdate> key_cache, value_cache;
  const Tensor past_lengths = call.has(kPastLengths) ? to_dense(call.input(kPastLengths)) : Tensor();
  AttentionMasks masks(call, kMasks, config.constants);
  // The padding of a preallocated cache may be uninitialized.
  const bool skips_out_of_bounds = past_lengths && masks.has_bounds() && masks.fill() == -INFINITY;
  const auto update_cache = [&](std::optional<CacheUpdate>& cache, Input past, Input new_rows) {
    if (call.has(kShiftsBefore))
      call.inputs[past] =
          evict_rows(call.input(past), call.input(kShiftsBefore), call.input(past).dim(2), past_lengths);
    return cache
        .emplace(call.input(past), call.input(new_rows), past_lengths, call.optional(kLength), skips_out_of_bounds)
        .present();
  };
  if (call.has(kPastK)) {
    check(!key_rows, "key_rows must be absent with a past cache; got both");
    call.outputs.at(1) = update_cache(key_cache, kPastK, kK);
    call.outputs.at(2) = update_cache(value_cache, kPastV, kV);
  }
  const Tensor &q = call.input(kQ), &k = key_cache ? key_cache->present() : call.input(kK),
               &v = value_cache ? value_cache->present() : call.input(kV);
  const Dims q_dims = get_unpacked_dims(q, query_rows), k_dims = get_unpacked_dims(k, key_rows),
             v_dims = get_unpacked_dims(v, key_rows);
  const int64_t bounded_key_count = skips_out_of_bounds ? masks.restrict_to_bounds(k_dims[2]) : INT64_MAX;
  const int64_t max_head_count = q_dims[1] == 1 ? std::lcm(k_dims[1], v_dims[1]) : q_dims[1];
  const Dims shape = masks.broadcast_with(broadcast_shapes(
      {q_dims[0], max_head_count, q_dims[2], 1}, broadcast_shapes({k_dims[0], 1, 1, k_dims[2]}, {v_dims[0], 1, 1, 1})));
  const int64_t batch_size = shape[0], head_count = shape[1], key_count = shape[3];
  const auto divides_heads = [&](int64_t kv_head_count) {
    return head_count == 0 || (kv_head_count > 0 && head_count % kv_head_count == 0);
  };
  q.data<float>();
  check(q.dims[3] == get_head_size(k) && v_dims[2] == key_count && divides_heads(k_dims[1]) && divides_heads(v_dims[1]),
        "expected equal head sizes of q and k, equal lengths of k and v, and head counts that divide ", head_count,
        "; got q ", q.dims, ", k ", k.dims, " and v ", v.dims);

  const Operand queries = make_operand(q, query_rows, batch_size, head_count, shape[2]);
  // Token-major, so that merging the heads needs no copy.
  call.output() =
      Tensor::allocate_in_order(DType::f32, queries.tensor.dims.slice(0, 3) + Dims{get_head_size(v)}, {0, 2, 1, 3});
  if (config.score_stage != ScoreStage::none) {
    check(skips_out_of_bounds && !query_rows && !masks.has_bias_or_keep(),
          "score_stage requires past lengths, bounds and a fill of -inf, without query_rows, bias or keep");
    call.outputs.at(3) = Tensor::zeros(DType::f32, shape.slice(0, 3) + Dims{read_capacity(call.input(kLength))});
  }
  const bool is_empty = call.output().size() == 0;
  const int64_t max_query_count = is_empty ? 0 : get_max_token_count(queries, batch_size);
  const bool is_decode = !is_empty && max_query_count <= kMaxDecodeQueries;
  const bool fuses_cache_update = is_decode && key_cache && k.dtype == DType::f32 && v.dtype == DType::f32 &&
                                  k_dims == v_dims && k_dims[0] == batch_size && k_dims[2] == key_count;
  if (key_cache && !fuses_cache_update) {
    key_cache->write_all_rows();
    value_cache->write_all_rows();
  }
  if (is_empty) return;

  Problem problem{config,
                  masks,
                  queries,
                  make_operand(k, key_rows, batch_size, k_dims[1], key_count),
                  make_operand(v, key_rows, batch_size, v_dims[1], key_count),
                  {call.output(), queries.rows},
                  batch_size,
                  max_query_count};
  problem.max_key_count = std::min(get_max_token_count(problem.k, batch_size), bounded_key_count);
  problem.group_size = std::gcd(head_count / k_dims[1], head_count / v_dims[1]);
  problem.skips_out_of_bounds = skips_out_of_bounds;
  const bool may_be_encoded =
      key_cache && skips_out_of_bounds && k_dims == v_dims && k_dims[0] == batch_size && k_dims[2] == key_count;
  problem.k.scales = load_scales(k, call.optional(kKeyScales), may_be_encoded);
  problem.v.scales = load_scales(v, call.optional(kValueScales), may_be_encoded);
  if (call.has(kSinks)) problem.sinks = to_dense(call.input(kSinks).broadcast_to({head_count}));
  if (fuses_cache_update) {
    problem.k.pending_update = &*key_cache;
    problem.v.pending_update = &*value_cache;
  }
  for (int64_t sequence = 0; sequence < batch_size; ++sequence)
    call.multiply_adds += head_count * queries.count_tokens(sequence) *
                          std::min(problem.k.count_tokens(sequence), bounded_key_count) *
                          (q.dims[3] + get_head_size(v));
  is_decode ? run_decode_attention(problem) : run_blocked_attention(problem);
  if (config.score_stage != ScoreStage::none) write_scores(problem, call.outputs[3]);
}

KernelPtr make_attention(const Attributes& attributes) {
  const Config config{attributes.real("scale", 1), attributes.real("softcap", 0),
                      static_cast<ZeroRows>(attributes.integer("zero_rows", 0)),
                      static_cast<ScoreStage>(attributes.integer("score_stage", 0)),
                      AttentionMasks::Constants(attributes)};
  return make_function_kernel(Layout::strided, Layout::strided, [config](Call& call) {
    run_attention(config, call);
    if (!call.has(kShiftsAfter)) return;
    for (const size_t index : {1, 2})
      call.outputs.at(index) =
          evict_rows(call.outputs.at(index), call.input(kShiftsAfter), read_capacity(call.input(kCapacity)));
  });
}

const KernelFactory factory("attention", make_attention);

}  // namespace
}  // namespace opweld::attention
