// Operators that only change strides. Attributes and inputs are ONNX's.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

KernelPtr make_transpose(const Attributes& attributes);
KernelPtr make_slice(const Attributes& attributes);
KernelPtr make_split(const Attributes& attributes);
KernelPtr make_expand(const Attributes& attributes);

}  // namespace opweld
