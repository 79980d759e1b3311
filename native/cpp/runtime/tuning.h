// Block sizes and thresholds that depend on the machine. The initializers are the default row of the table.
#pragma once

#include "runtime/cpu.h"

namespace opweld {

struct TuningConfig {
  // The maximum k of a block, per format.
  int64_t f32_kc = 768;      // two blocks of weights and a block of rows share L2
  int64_t paired_kc = 1024;  // a tile of packed rows stays in L1
  int64_t block_f32_kc = 512, block_int8_kc = 1024;
  int64_t min_mc = 60, max_mc = 200;  // rows per block

  int64_t gemv_task_bytes = 256 << 10;         // of weights; small enough for work stealing
  int64_t min_paired_rows = 5;                 // consecutive safe rows between rows that use the fallback
  int64_t min_bf16_storage_weights = 1 << 16;  // smaller matrices stay in cache as float32
  int64_t max_register_dequantize_rows = 8;    // for more rows, a block of weights is dequantized to memory first
  double max_spill_fraction = 0.3;             // of the vectors of Dot::u8s8 weights; above it, Dot::s16 is faster
  int64_t max_small_matmul_k = 64;             // batched matmuls of one panel bypass the driver up to this k
  int64_t max_unpacked_b_rows = 192;           // for more rows, a non-constant b is packed as a whole

  int64_t min_conv_block_pixels = 48;
  int64_t chain_strip_pixels = 96;       // amortizes a pass over a layer's weights
  double chain_l2_fraction = 0.85;       // for the weights and ring buffers of streamed layers
  int64_t min_im2col_patches = 96;       // amortizes reading the weights
  int64_t im2col_floats = 1 << 17;       // of patches per thread
  int64_t min_planar_width = 48;         // from which a depthwise convolution keeps the NCHW layout
  int64_t planar_band_floats = 4096;     // of padded rows, which stay in L1
  int64_t pool_block_elements = 2048;    // stay in L1
  int64_t min_winograd_tiles = 12;       // per block, if the transformed weights fit in L2
  int64_t uncached_winograd_tiles = 30;  // per block, if they do not
};

// Returns the row for active_isa().
const TuningConfig& get_tuning_config();

}  // namespace opweld
