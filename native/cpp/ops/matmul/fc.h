// Fully connected layers: x, viewed as a matrix, times [k, columns] weights, plus a bias, then post-ops.
#pragma once

#include "gemm/packed_matrix.h"
#include "ops/matmul/post_ops.h"

namespace opweld {

// The first `row_axes` axes of x are rows, and the rest are flattened.
struct FcShape {
  Dims result;
  int64_t rows;
  FcShape(const Dims& x, int64_t row_axes, int64_t k, int64_t columns);
};

// For weights in any format, which are concatenated matrices with `widths` columns. Each matrix has its own output.
// Inputs: x, then the post-ops' operands. Attributes: row_axes, post_ops.
// gate: post-ops without operands. With it, two groups have one output: post_ops(gate(first) * second).
KernelPtr make_fc(std::shared_ptr<const PackedMatrix> weights, std::vector<int64_t> widths,
                  const Attributes& attributes);

// The same for float32 `weights`, a list of matrices, and their concatenated `bias`.
// storage: "bfloat16" rounds the weights, "paired" requests the paired GEMM, "int16" quantizes the weights and x, and
// "int16_weights" only the weights.
KernelPtr make_packed_fc(const Attributes& attributes);

}  // namespace opweld
