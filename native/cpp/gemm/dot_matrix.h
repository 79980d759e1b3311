// The formats for 8-bit and 16-bit operands, on the micro-kernels in ukernels/dot_gemm.h.
#pragma once

#include "gemm/packed_matrix.h"
#include "ukernels/dot_gemm.h"

namespace opweld {

// Whether this CPU has the instructions, and ONEDNN_MAX_CPU_ISA allows them.
bool can_run(simd::Dot dot);

// Returns the fastest instruction sequence that is exact for these int8 or uint8 weights.
simd::Dot select_exact_dot(const Tensor& weights);

class DotMatrix {
 public:
  // `weights` is [groups, segments, segment size, columns per group], with any strides. Each segment is padded to whole
  // k-groups. uint8 weights are packed minus 128.
  DotMatrix(simd::Dot dot, const Tensor& weights, const Tensor& bias, Lifetime lifetime);

  simd::Dot dot() const { return dot_; }
  const PackedMatrix& packed() const { return packed_; }
  // The strides and offsets of args.a are in bytes.
  void multiply(MatmulArgs args, const simd::DotParams& params) const;

 private:
  simd::Dot dot_;
  PackedMatrix packed_;
};

}  // namespace opweld
