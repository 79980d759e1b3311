// Operators that read or make shapes. Attributes and inputs are ONNX's, unless said otherwise.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

KernelPtr make_shape(const Attributes& attributes);
KernelPtr make_size(const Attributes& attributes);
KernelPtr make_constant_of_shape(const Attributes& attributes);
KernelPtr make_range(const Attributes& attributes);

// Polynomials in the inputs' dimensions, as an int64 vector, or as a scalar if `scalar` is set.
// items: per element a list of terms; a term is (coefficient, input, axis, input, axis, ...).
KernelPtr make_dimensions(const Attributes& attributes);

}  // namespace opweld
