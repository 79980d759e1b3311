// A format defines how weights are stored and multiplied. PackedMatrix is the packer and the driver for all formats.
#pragma once

#include <functional>
#include <string>

#include "runtime/range.h"
#include "runtime/tensor.h"
#include "runtime/tuning.h"
#include "ukernels/gemm.h"

namespace opweld {

using GemmUkernel = std::function<void(const simd::GemmArgs&)>;

// Weights are split into panels of at most nr columns, and K into blocks. Each function handles one block of a panel.
// `width` is the panel's column count, rounded up to whole vectors. The functions capture the format's parameters.
struct Format {
  std::string name;  // the variant that `explain` shows
  int mr, nr;        // the register tile
  int64_t max_kc;
  std::function<int64_t(int64_t kc, int64_t width)> get_block_bytes;
  GemmUkernel gemm_ukernel;  // null if every call supplies MatmulArgs::ukernel
  // Packs dense [kc, width] weights, which it may overwrite. If null, they are stored unchanged.
  std::function<void(char* target, char* weights, Range k_range, int64_t width, const float* bias)> pack_weights = {};
  // For a format that packs rows once for all panels. pack_rows reads the rows of `a` and writes those of `c`.
  std::function<int64_t(int64_t kc)> get_packed_row_floats = {};
  std::function<void(const simd::GemmArgs&)> pack_rows = {};
  int64_t kr = 1;                                                // blocks start at multiples of it
  int a_element_size = 4;                                        // the unit of a's strides and offsets, in bytes
  std::function<void(const simd::GemvArgs&)> gemv_ukernel = {};  // optional
  // If false, post-ops run after the last block, as in the GEMV, and c must not alias their operands.
  bool fuses_post_ops = true;
  // An exception to the above: the last block adds a leading addend, which rounds the same and hides its cache misses.
  bool fuses_addend = false;
};

Format make_f32_format();
// bfloat16 weights, which are converted to float32 in registers.
Format make_bf16_storage_format();

}  // namespace opweld
