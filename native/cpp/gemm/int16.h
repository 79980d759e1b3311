// The formats of ukernels/int16_gemm.h.
#pragma once

#include <optional>

#include "gemm/packed_matrix.h"
#include "ukernels/int16_gemm.h"

namespace opweld {

// Returns the fastest method that quantizes both operands on this CPU.
simd::Int16Method select_int16_method();

// Returns nothing if k is 0, or if a weight is not finite, or is so large that a scaled sum could overflow.
// With `uses_gemv`, the matrix is for PackedMatrix::multiply_or_gemv, and c must not alias a post-op's operand.
std::optional<PackedMatrix> pack_int16(const std::vector<Tensor>& parts, PackedMatrix::Shape shape, const Tensor& bias,
                                       simd::Int16Method method, bool uses_gemv);

}  // namespace opweld
