// Exact matmuls and convolutions of 8-bit integers. They take the inputs and attributes of IntegerLayer.
#pragma once

#include "ops/quant/integer_layer.h"

namespace opweld {

// weights: [k, columns]. x_scale and x_zero are scalars, or broadcast against x's shape with a last axis of 1.
KernelPtr make_quantized_fc(const Attributes& attributes);

// weights, group and the window's attributes, as for Conv. The result is channels-last.
// x_scale and x_zero are one number, or [batch, 1, ...].
KernelPtr make_quantized_convolution(const Attributes& attributes);

// Runs a layer of one group and one segment on the rows of input 0.
void run_integer_fc(const IntegerLayer& layer, const Call& call, const Tensor& result);

}  // namespace opweld
