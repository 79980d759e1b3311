// The format of ukernels/paired.h, which exceeds the FMA peak on CPUs with spare adders, and its guard.
#pragma once

#include <optional>

#include "gemm/packed_matrix.h"

namespace opweld {

// Errors relative to an output's |x| @ |w|. They leave 1e-5 of the bounds in docs/accuracy.md for the summation.
constexpr float kMatmulTolerance = 4e-5f, kConvolutionTolerance = 9e-5f;

// A row that could exceed `tolerance` uses the fallback. Returns nothing if most rows would, or if results must be
// exact. With `bf16`, all weights must be exactly representable in bfloat16.
std::optional<PackedMatrix> pack_paired(const std::vector<Tensor>& parts, PackedMatrix::Shape shape, const Tensor& bias,
                                        float tolerance, bool bf16 = false);

}  // namespace opweld
