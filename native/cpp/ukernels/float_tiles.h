// The float32 micro-kernel.
#pragma once

#include "ukernels/tile.h"

namespace opweld::simd {
namespace {

// Weights::load_vector(gemm, row of b, k, vector) loads the weights, and Weights::Args is the type of `gemm`.
template <class Weights, bool kIndirect = false, int kPanelVectors = get_nr(kIsa) / kLanes>
struct FloatTiles {
  static constexpr int kMaxVectors = kPanelVectors;
  // A panel below nr columns frees registers for more rows. The row pointers limit those to 8.
  static constexpr int get_max_mr(int vectors) { return vectors * kLanes == get_nr(kIsa) ? kMaxMr : 8; }

  template <int kRows, int kVectors>
  [[gnu::noinline]] static void run_tiles(const typename Weights::Args& gemm, int64_t first_row, int64_t tile_count,
                                          Prefetch& prefetch) {
    for (; tile_count > 0; --tile_count, first_row += kRows) {
      const float* a[kRows];
      Vec sums[kRows * kVectors];
      OPWELD_UNROLL
      for (int row = 0; row < kRows; ++row) a[row] = get_row<float>(gemm, first_row + row);
      OPWELD_UNROLL
      for (int index = 0; index < kRows * kVectors; ++index) sums[index] = Vec{};
      if (gemm.kc >= 32) prefetch_tile<kRows, kVectors>(gemm, first_row);
      const float* b = static_cast<const float*>(gemm.b);
      const char* prefetch_address = prefetch.next;
      const int64_t kc = gemm.kc, *const k_offsets = gemm.k_offsets;
      const int64_t b_stride = kIndirect ? kVectors * kLanes : gemm.b_stride, prefetch_stride = prefetch.stride;
      const auto accumulate = [&](int64_t k) OPWELD_INLINED {
        const int64_t offset = kIndirect ? k_offsets[k] : k;
        Vec weights[kVectors];
        OPWELD_UNROLL
        for (int vector = 0; vector < kVectors; ++vector)
          weights[vector] = Weights::load_vector(gemm, b, offset, vector);
        OPWELD_UNROLL
        for (int row = 0; row < kRows; ++row) {
          if (kLanes == 4) asm volatile("");  // or GCC loads all of a's values first, and spills NEON's accumulators
          const Vec a_value = splat(a[row][offset]);
          OPWELD_UNROLL
          for (int vector = 0; vector < kVectors; ++vector)
            sums[row * kVectors + vector] = multiply_add(a_value, weights[vector], sums[row * kVectors + vector]);
        }
        b += b_stride;
      };
      const auto prefetch_and_accumulate = [&](int64_t k) OPWELD_INLINED {
        if (kVectors > 1) __builtin_prefetch(prefetch_address, 0, 2);
        if (!kIndirect && kVectors * sizeof(Vec) > kCacheLine) __builtin_prefetch(prefetch_address + kCacheLine, 0, 2);
        accumulate(k);
        if (kVectors > 1) prefetch_address += prefetch_stride;
      };
      int64_t k = 0;
      if constexpr (kIsa == Isa::avx2) {
        for (; k != (kc & (kUnroll - 1)); ++k) accumulate(k);
        for (; k != kc; k += kUnroll) {
          prefetch_unrolled(prefetch_address, prefetch_stride * kUnroll);
          OPWELD_UNROLL
          for (int index = 0; index < kUnroll; ++index) accumulate(k + index);
        }
      } else if constexpr (kIndirect) {
        do prefetch_and_accumulate(k);
        while (++k != kc);
      } else {
        _Pragma("GCC unroll 2") for (; k < kc; ++k) prefetch_and_accumulate(k);
      }
      prefetch.next = prefetch_address;
      store_tile<kRows, kVectors>(sums, gemm, first_row);
    }
  }
};

}  // namespace
}  // namespace opweld::simd
