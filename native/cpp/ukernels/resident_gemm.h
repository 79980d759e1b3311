// A float32 GEMM for weights that stay in cache. Each tile of rows passes through several panels, so that the setup of
// a tile, which dominates if K is short, is not repeated, and rows of the result are written sequentially.
#pragma once

#include "ukernels/gemm.h"

namespace opweld::simd {

// `columns` is that of one panel, in whole vectors, and b is dense. It neither accumulates nor prefetches.
struct ResidentGemmArgs : GemmArgs {
  int64_t panel_count = 1;  // consecutive in memory, of equal width
  // A single panel of 2 vectors may be preceded by this one of 1 vector. `columns` then counts both.
  const float* narrow_panel = nullptr;
};

template <Isa>
void multiply_resident_panels(const ResidentGemmArgs& gemm);

// With 16 registers, a panel has at most 2 vectors, and the tile for 1 vector is bound by loads.
constexpr bool can_join_narrow_panel(Isa isa) { return get_register_count(isa) == 16; }

}  // namespace opweld::simd
