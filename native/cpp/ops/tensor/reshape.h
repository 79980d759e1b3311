// Reshape, Squeeze, Unsqueeze and Flatten.
#pragma once

#include <functional>

#include "runtime/kernel.h"

namespace opweld {

// Resolves the 0s and the -1 in a Reshape's target.
Dims reshape_dims(const Dims& source, Dims target, bool allow_zero = false);

// Returns the function that infers the output shape. op: one of the four operators. axis, allowzero: as in ONNX.
std::function<Dims(const Call&)> make_shape_inference(const Attributes& attributes);

// A view where strides allow it, and a copy otherwise.
KernelPtr make_reshape(const Attributes& attributes);

// kernel: another kernel. target: a Reshape target for its result.
KernelPtr make_then_reshape(const Attributes& attributes);

}  // namespace opweld
