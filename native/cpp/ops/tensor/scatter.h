// Operators that write by index. Attributes and inputs are ONNX's.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

KernelPtr make_scatter_elements(const Attributes& attributes);
KernelPtr make_scatter_nd(const Attributes& attributes);
KernelPtr make_one_hot(const Attributes& attributes);
KernelPtr make_trilu(const Attributes& attributes);

}  // namespace opweld
