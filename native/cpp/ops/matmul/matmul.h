// Matmuls of two non-constant inputs.
#pragma once

#include <functional>

#include "runtime/kernel.h"

namespace opweld {

namespace onednn {
// result = a * b, for non-empty operands of the result's rank, with any strides.
using Multiply = std::function<void(const Tensor& result, const Tensor& a, const Tensor& b)>;
// Defined in onednn/, and null without oneDNN. With `broadcasts`, it caches the primitives for its latest shapes.
Multiply make_multiply(bool broadcasts);
}  // namespace onednn

// Runs on oneDNN, or on opweld's GEMM if the attribute `packs` is set or the build has no oneDNN.
class MatmulBackend {
 public:
  explicit MatmulBackend(const Attributes& attributes);
  // result = a * b, for operands of the result's rank whose batch dimensions broadcast. Any strides.
  void run(const Tensor& result, const Tensor& a, const Tensor& b) const;

 private:
  onednn::Multiply onednn_;
};

// Inputs: a, b, then optional Reshape targets for a, b and the result, then the post-ops' operands.
// Each operand is reshaped, then transposed by a_perm or b_perm. The result is scaled by alpha, transposed by
// result_perm, reshaped, and passed to the post_ops. Transpositions are views. broadcasts = 0 guarantees equal batch
// dimensions or a 2-D `b`; oneDNN's GEMM then needs no setup per shape.
KernelPtr make_matmul(const Attributes& attributes);

}  // namespace opweld
