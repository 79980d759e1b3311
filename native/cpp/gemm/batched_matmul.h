// Batched matmuls of two non-constant inputs on opweld's GEMM, which needs no setup per shape.
#pragma once

#include "runtime/tensor.h"

namespace opweld {

// result = a * b, for non-empty operands of the result's rank whose batch dimensions broadcast. Any strides.
void multiply_batched(const Tensor& result, Tensor a, Tensor b);

}  // namespace opweld
