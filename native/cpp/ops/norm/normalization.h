// LayerNorm and RMSNorm.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// Inputs: x, scale, bias (optional), and an addend (optional) that broadcasts with x.
// Outputs: the normalized sum, and optionally the sum. axis, epsilon: as in ONNX. centers: 0 for RMSNorm.
KernelPtr make_normalization(const Attributes& attributes);

// Normalizes a sum of table rows over the last axis.
// Inputs: scale, bias (optional), addend (optional), then pairs of a table and its indices. epsilon, centers.
KernelPtr make_embedding_normalization(const Attributes& attributes);

}  // namespace opweld
