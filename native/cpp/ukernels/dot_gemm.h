// GEMMs of 8-bit and 16-bit operands, on instructions that take the dot product of two 32-bit k-groups.
#pragma once

#include "ukernels/gemm.h"

namespace opweld::simd {

// The instruction sequence that multiplies a k-group of activations by one of weights.
enum class Dot {
  u8s8_vnni,  // four uint8 by four int8, with VNNI
  u8s8,       // the same with AVX2, which saturates the sum of each pair of products at 16 bits
  s16,        // two int16 by two int16, on any CPU
  bf16,       // two bfloat16 by two bfloat16 into a float, with AVX-512 BF16
  depthwise,  // each column reads its own uint8 at each k offset; a k-group holds one int16
};

// For Dot::u8s8. If a pair of weights could saturate, the second moves to a separate vector of k-groups, which is
// accumulated afterwards. Each panel ends with this list. An entry is a segment's index, a byte offset in the segment,
// and the vector.
struct Spills {
  const int32_t* entries;
  int64_t counts[4];  // entries per vector of the panel's columns
};
constexpr int kSpillHeaderSize = 2, kSpillsBytes = 64;

// Dot::u8s8 adds a chain of 8 k-groups in 16-bit lanes if the activations are small enough for that to be exact, as
// most are after a Relu. A lane gets 16 products, so by Cauchy-Schwarz its sum is at most the L2 norm of its
// activations times that of its positive weights, and likewise for the negative ones. For each chain, the int32 limit
// of the activations' squared norm follows a panel's Spills. Limits and norms are readable kChainPadding elements past
// their end.
constexpr int kChainBytes = 32, kChainPadding = 8;

// quantized = clamp(round(x), low, high) + zero, where x is already divided by the scale
struct QuantizationRange {
  float low, high;
  int32_t zero;
};

// K consists of a contiguous segment of `k_groups` at each of GemmArgs::k_offsets, which are in bytes.
// The other fields convert integer sums to results, in this order; null ones are skipped. Arrays are indexed like the
// whole result, and per-column arrays are readable one vector past their end.
struct DotParams {
  int64_t segment_count, k_groups;
  const int32_t* column_offsets = nullptr;  // added to the sums; if null, the sums are the result
  struct {
    const int32_t *rows, *columns;  // their product is subtracted
    int64_t group_stride;           // of `rows`
  } corrections[2] = {};
  const float *scales = nullptr, *row_scales = nullptr, *bias = nullptr;  // without `scales` the result is int32
  bool quantize_output = false;  // the result has 8 bits, so post_ops replace the epilogue
  PostOpList post_ops = {};
  float inverse_scale = 1;  // applied after post-ops, if there are any
  QuantizationRange output_range = {};
  // The quantized result (without its zero point) and the residual are weighted, added and quantized again.
  const uint8_t* residual = nullptr;
  float result_weight = 0, residual_weight = 0, residual_shift = 0;
  QuantizationRange sum_range = {};
  // Optional, for Dot::u8s8: from compute_chain_norms(chain_origin). Every segment must consist of whole chains.
  const int32_t* chain_norms = nullptr;
  const uint8_t* chain_origin = nullptr;
};

// For each of `count` chains of activations, the larger squared L2 norm of its low and its high 16-bit lanes.
template <Isa>
void compute_chain_norms(int32_t* norms, const uint8_t* source, int64_t count);

// The limits of those norms for the first `count` chains of a packed panel.
template <Isa>
void compute_chain_limits(int32_t* limits, const int32_t* panel, int64_t count, int64_t width);

template <Isa>
void multiply_dots(const GemmArgsWith<DotParams>& gemm, Dot dot);

}  // namespace opweld::simd
