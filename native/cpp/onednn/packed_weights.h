#pragma once

#include "onednn/engine.h"
#include "ops/matmul/post_ops.h"
#include "runtime/shape_cache.h"

namespace opweld::onednn {

// A [k, columns] weight matrix, packed once in the layout that oneDNN prefers.
class PackedWeights {
 public:
  // The weights are float32, bfloat16 or int8, and not empty. For int8, x is uint8 and the result int32;
  // for the others, x has the weights' type and the result is float32.
  explicit PackedWeights(const Tensor& weights);

  int64_t k() const { return packed_.dims[is_inner_product()]; }
  int64_t column_count() const { return packed_.dims[!is_inner_product()]; }

  // `x` is [rows, k]. Removes from `post_ops` the leading ones that are fused into the primitive.
  Tensor multiply(const Tensor& x, std::vector<simd::PostOp>& post_ops) const;

 private:
  struct CachedPrimitive {
    dnnl::primitive primitive;
    size_t post_op_count;
  };

  // With AVX2, the float32 matmul of oneDNN 3.2 packs its weights on every call, and the inner product does not.
  // Its weights are [columns, k].
  bool is_inner_product() const { return input_dtype_ == DType::f32; }

  dnnl::primitive_desc create_primitive_desc(int64_t row_count, const Descriptor& weights,
                                             const dnnl::post_ops& post_ops) const;

  DType input_dtype_, result_dtype_;
  Tensor packed_;
  ShapeCache<CachedPrimitive> primitives_;
};

}  // namespace opweld::onednn
