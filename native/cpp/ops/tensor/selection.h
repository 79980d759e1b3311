// Operators that select elements by value. Attributes and inputs are ONNX's.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// Of equal elements the earlier one comes first. NaN counts as the largest number.
KernelPtr make_top_k(const Attributes& attributes);
KernelPtr make_non_zero(const Attributes& attributes);
KernelPtr make_compress(const Attributes& attributes);

}  // namespace opweld
