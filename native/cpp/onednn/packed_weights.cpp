#include "onednn/packed_weights.h"

#include "runtime/copy.h"

namespace opweld::onednn {
namespace {

using simd::MapKind;

constexpr int64_t kTypicalRowCount = 128;

Descriptor describe_matrix(int64_t row_count, int64_t column_count, DType dtype, FormatTag tag = FormatTag::ab) {
  return {{row_count, column_count}, to_data_type(dtype), tag};
}

// Returns 0 unless the post-op is binary and its operand is one row or a dense matrix.
int64_t count_operand_rows(const simd::PostOp& post_op, int64_t row_count, int64_t column_count) {
  if (!is_binary(post_op.map) || post_op.operand.broadcasts_columns) return 0;
  return post_op.operand.row_stride == 0 ? 1 : post_op.operand.row_stride == column_count ? row_count : 0;
}

// Arithmetic only. oneDNN's activations are no faster than a separate pass, its relu drops a NaN, and its GELU turns
// infinity into a NaN.
bool try_append_post_op(dnnl::post_ops& fused_ops, const simd::PostOp& post_op, int64_t row_count,
                        int64_t column_count) {
  using dnnl::algorithm;
  const auto append_binary = [&](algorithm kind) {
    const int64_t operand_row_count = count_operand_rows(post_op, row_count, column_count);
    if (operand_row_count) fused_ops.append_binary(kind, describe_matrix(operand_row_count, column_count, DType::f32));
    return operand_row_count > 0;
  };
  switch (post_op.map.kind) {
    case MapKind::add: return append_binary(algorithm::binary_add);
    case MapKind::sub: return append_binary(algorithm::binary_sub);
    case MapKind::mul: return append_binary(algorithm::binary_mul);
    case MapKind::linear:
      fused_ops.append_eltwise(algorithm::eltwise_linear, post_op.map.alpha, post_op.map.beta);
      return true;
    default: return false;
  }
}

}  // namespace

PackedWeights::PackedWeights(const Tensor& weights)
    : input_dtype_(weights.dtype == DType::i8 ? DType::u8 : weights.dtype),
      result_dtype_(weights.dtype == DType::i8 ? DType::i32 : DType::f32) {
  check(weights.rank() == 2 && weights.size() > 0, "expected non-empty weights of rank 2; got the shape ",
        weights.dims);
  const Tensor source = is_inner_product() ? weights.transposed({1, 0}) : weights;
  const Descriptor any_layout = describe_matrix(source.dims[0], source.dims[1], weights.dtype, FormatTag::any);
  packed_ = allocate_in_layout(weights.dtype, create_primitive_desc(kTypicalRowCount, any_layout, {}).weights_desc(0),
                               Lifetime::session);
  copy_into(packed_, source.is_compact() ? source : copy_to_dense(source));
}

dnnl::primitive_desc PackedWeights::create_primitive_desc(int64_t row_count, const Descriptor& weights,
                                                          const dnnl::post_ops& post_ops) const {
  const auto shape = weights.get_dims();
  dnnl::primitive_attr attr = make_primitive_attr();
  attr.set_post_ops(post_ops);
  const Descriptor x = describe_matrix(row_count, shape[is_inner_product()], input_dtype_);
  const Descriptor result = describe_matrix(row_count, shape[!is_inner_product()], result_dtype_);
  if (!is_inner_product()) return dnnl::matmul::primitive_desc(get_engine(), x, weights, result, attr);
  return dnnl::inner_product_forward::primitive_desc(get_engine(), dnnl::prop_kind::forward_inference, x, weights,
                                                     result, attr);
}

Tensor PackedWeights::multiply(const Tensor& x, std::vector<simd::PostOp>& post_ops) const {
  const int64_t row_count = x.dims[0];
  const Tensor source = to_dense(x), result = Tensor::empty(result_dtype_, {row_count, column_count()});
  check(x.dtype == input_dtype_, "expected an input of ", input_dtype_, "; got ", x.dtype);
  if (row_count == 0) return result;
  Dims operand_row_counts;
  for (size_t index = 0; index < std::min<size_t>(post_ops.size(), Dims::kMaxRank); ++index)
    operand_row_counts.push_back(count_operand_rows(post_ops[index], row_count, column_count()));
  const OneDnnThreads threads(packed_.size() + result.size() * k() / 16);
  const CachedPrimitive cached = primitives_.get({{row_count, threads.size()}, operand_row_counts}, [&] {
    dnnl::post_ops fused_ops;
    while (fused_ops.len() < operand_row_counts.size() &&
           try_append_post_op(fused_ops, post_ops[fused_ops.len()], row_count, column_count()))
      continue;
    const auto fused = create_primitive_desc(row_count, describe_tensor(packed_), fused_ops);
    if (is_optimized(fused)) return CachedPrimitive{dnnl::primitive(fused), size_t(fused_ops.len())};
    return CachedPrimitive{dnnl::primitive(create_primitive_desc(row_count, describe_tensor(packed_), {})), 0};
  });
  Arguments arguments = {{DNNL_ARG_SRC, wrap_tensor(source)},
                         {DNNL_ARG_WEIGHTS, wrap_tensor(packed_)},
                         {DNNL_ARG_DST, wrap_tensor(result)}};
  for (size_t index = 0; index < cached.post_op_count; ++index)
    if (operand_row_counts[index])
      arguments[DNNL_ARG_ATTR_MULTIPLE_POST_OP(index) | DNNL_ARG_SRC_1] = {
          describe_matrix(operand_row_counts[index], column_count(), DType::f32), get_engine(),
          const_cast<float*>(post_ops[index].operand.data)};
  execute_primitive(cached.primitive, std::move(arguments));
  post_ops.erase(post_ops.begin(), post_ops.begin() + cached.post_op_count);
  return result;
}

}  // namespace opweld::onednn
