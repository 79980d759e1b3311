// GEMMs with 2-bit, 4-bit or 8-bit weights that have a scale for each group of a column: (quantized - zero) * scale.
#pragma once

#include "ukernels/gemm.h"

namespace opweld::simd {

// A panel is a sequence of groups. Each has a row of scales, an optional row of zero points, and then rows of 32-bit
// k-groups. A k-group holds consecutive weights of one column, the first in its lowest bits.
struct BlockLayout {
  enum class ScaleType { f32, f16, bf16 };

  int bits, group;  // weights per scale: a power of two, at least 8 and a whole k-group
  ScaleType scale_type;
  bool has_zeros;                  // otherwise the zero point is the midpoint of the range
  bool use_non_temporal_prefetch;  // for the weights of a GEMM with one row

  [[gnu::always_inline]] int scale_size() const { return scale_type == ScaleType::f32 ? 4 : 2; }
  // In bytes per column of a group.
  [[gnu::always_inline]] int header_size() const { return scale_size() * (1 + has_zeros); }
  [[gnu::always_inline]] int size() const { return header_size() + group * bits / 8; }
  // The number of activations that share a scale. Without VNNI their sum must fit 16 bits, which allows 32.
  [[gnu::always_inline]] int row_block_size() const { return group < 32 ? group : 32; }
};

// Dequantizes `kc` rows of a panel of `width` columns. first_column and `columns` are multiples of the vector size.
template <Isa>
void dequantize_blocks(const BlockLayout& layout, float* target, const char* panel, int64_t width, int64_t kc,
                       int first_column, int columns);

// In float32, with the weights dequantized in registers. Rows are zero-padded to a multiple of 8, and of a k-group.
template <Isa>
void multiply_blocks(const BlockLayout& layout, const GemmArgs& gemm);

// Follows the int8 values of each block of a quantized row.
struct RowBlockParams {
  float scale, sum;  // `sum` is that of the dequantized values
  int32_t offset;    // the default zero point's contribution to the dot product
};

// Quantizes the rows of `a` into `c`, to int8 with a scale per block. The functions from here on require AVX2 and
// layout.group >= 16.
template <Isa>
void quantize_row_blocks(const BlockLayout& layout, const GemmArgs& gemm);

// For rows from quantize_row_blocks. Without `vnni`, layout.bits must be 2 or 4.
template <Isa>
void multiply_blocks_int8(const BlockLayout& layout, bool vnni, const GemmArgs& gemm);
template <Isa>
void multiply_vector_int8(const BlockLayout& layout, bool vnni, const GemvArgs& gemm);

}  // namespace opweld::simd
