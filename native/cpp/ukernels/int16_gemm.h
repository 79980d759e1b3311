// The int16 GEMM. Each group of kInt16GroupSize values of a row or a column has a float32 scale, which limits the
// group's L2 norm. By Cauchy-Schwarz the dot product of two groups then fits int32, so wrapping on the way is harmless.
#pragma once

#include "ukernels/gemm.h"

namespace opweld::simd {

enum class Int16Method {
  // a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, which is exact in integers. It has the instruction count of
  // vpmaddwd and vpaddd, with half of the multiplications, whose execution units are the bottleneck.
  paired,
  vnni,
  dequantized,  // only the weights are quantized, and the float32 micro-kernel multiplies them
};

constexpr int kInt16GroupSize = 128, kMaxInt16Groups = 7;  // per block of K
constexpr int kInt16Kr = 16;                               // K is padded with zeros to a multiple of it

constexpr int64_t get_padded_k(int64_t k) { return (k + kInt16Kr - 1) / kInt16Kr * kInt16Kr; }

// A paired tile keeps two rows of weights in registers, and needs four temporary ones.
constexpr int get_int16_mr(Int16Method method) { return method == Int16Method::paired ? 4 : kMaxMr; }

// The header of one block of a packed row. The int16 values follow it, padded to a multiple of 64 bytes.
struct alignas(64) Int16Row {
  float scales[kMaxInt16Groups];
  int32_t corrections[kMaxInt16Groups];  // the sums of -a0 a1
  int32_t has_infinity;                  // in this row or an earlier one of the same call
};

// A group of a panel is `width` scales, `width` sums of -b0 b1, and `width` pairs of int16 for each two values of k.
constexpr int64_t get_int16_panel_words(int64_t kc, int64_t width) {
  return (2 * ((kc + kInt16GroupSize - 1) / kInt16GroupSize) + get_padded_k(kc) / 2) * width;
}

// Quantizes [kc, width] weights. A group gets the scale NaN if a weight is not finite or could overflow float32.
template <Isa>
void quantize_int16_panel(int32_t* target, const float* weights, int64_t kc, int64_t width, Int16Method method);

template <Isa>
void dequantize_int16_panel(float* target, const int32_t* panel, int64_t kc, int64_t width);

// Implements Format::pack_rows. A block's k_offsets must be consecutive.
template <Isa>
void quantize_int16_rows(const GemmArgs& gemm, Int16Method method);

// Without an epilogue, these two give the same bits.
template <Isa>
void multiply_int16_panel(const GemmArgs& gemm, Int16Method method);
template <Isa>
void multiply_int16_vector(const GemvArgs& gemv);

}  // namespace opweld::simd
