// Element-wise operators for all numeric types, as shape and mask computations use them.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// NaN in either operand propagates.
template <class T>
T minimum(T x, T y) {
  return y < x || y != y ? y : x;
}
template <class T>
T maximum(T x, T y) {
  return y > x || y != y ? y : x;
}

// op: the ONNX name of an arithmetic, comparing or logical operator. Its attributes are ONNX's.
KernelPtr make_scalar_op(const Attributes& attributes);

KernelPtr make_where(const Attributes& attributes);

// to: NumPy's name of the element type.
KernelPtr make_cast(const Attributes& attributes);
Tensor cast(const Tensor& tensor, DType to);

}  // namespace opweld
