// The GEMM of precision="int8". Both operands are multiplied along K by signs and by Hadamard blocks, which leaves the
// matmul unchanged and spreads an outlier over its block. Each block is then quantized to 8 bits with its own scale.
#pragma once

#include "ukernels/gemm.h"

namespace opweld::simd {

constexpr int kRotationSize = 128;
// A quantized block is 32 k-groups and a scale. K-group g holds the elements g, g + 32, g + 64 and g + 96.
constexpr int kRotatedKGroups = kRotationSize / 4, kRotatedBlockFloats = kRotatedKGroups + 1;
// The k-groups with equal g % kRotatedChains form a chain, whose sums fit in 16-bit lanes.
constexpr int kRotatedChains = 4;

constexpr int64_t count_rotated_blocks(int64_t k) { return (k + kRotationSize - 1) / kRotationSize; }

// All of these compute the same integers.
enum class RotatedDot {
  vnni,
  emulated_vnni,  // on any CPU
  sums_16,        // AVX2 or AVX-512: vpmaddubsw and vpaddw along each chain
};

// A block of a panel has a row for each k-group, in the order of the chains, and then a row of scales. A row of initial
// sums, which cancel the activations' zero point, precedes each chain for RotatedDot::sums_16, and otherwise the first.
constexpr int get_rotated_block_rows(RotatedDot dot) {
  return kRotatedBlockFloats + (dot == RotatedDot::sums_16 ? kRotatedChains : 1);
}

// Multiplies the rows of `a` by `factors`, rotates and quantizes them, and writes their blocks to the rows of `c`.
// `factors` is readable in whole blocks. A block with a NaN or an infinity gets a scale of NaN.
template <Isa>
void pack_rotated_rows(const GemmArgs& gemm, const float* factors);

// The same for the columns of dense [kc, width] weights.
template <Isa>
void pack_rotated_weights(int32_t* target, const float* weights, int64_t kc, int64_t width, const float* factors,
                          RotatedDot dot);

// `a` holds quantized rows. An indirect GEMM has one k offset for each block.
template <Isa>
void multiply_rotated(const GemmArgs& gemm, RotatedDot dot);

}  // namespace opweld::simd
