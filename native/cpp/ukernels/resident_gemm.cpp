#include "ukernels/resident_gemm.h"

#include "ukernels/tile.h"

namespace opweld::simd {
namespace {

template <bool kIndirect>
struct ResidentTiles {
  static constexpr int kPanelVectors = get_nr(kIsa) / kLanes;
  static constexpr int kMaxVectors = kPanelVectors + can_join_narrow_panel(kIsa);
  static constexpr int get_max_mr(int vectors) {
    return vectors > kPanelVectors ? 4 : vectors == kPanelVectors ? kMaxMr : 8;
  }

  // Adds the products with the panel at `b` to `sums`, and returns the address of the next panel.
  template <int kRows, int kVectors>
  static OPWELD_INLINE const float* accumulate_panel(Vec (&sums)[kRows * kVectors], const ResidentGemmArgs& gemm,
                                                     const float* const (&a)[kRows], const float* b) {
    constexpr int kNarrowVectors = kVectors > kPanelVectors, kStride = (kVectors - kNarrowVectors) * kLanes;
    const int64_t kc = gemm.kc, *const k_offsets = gemm.k_offsets;
    const float* narrow_b = gemm.narrow_panel;
    const auto accumulate = [&](int64_t k) OPWELD_INLINED {
      const int64_t offset = kIndirect ? k_offsets[k] : k;
      Vec weights[kVectors];
      OPWELD_UNROLL
      for (int vector = 0; vector < kVectors; ++vector)
        weights[vector] = load(vector < kNarrowVectors ? narrow_b : b + (vector - kNarrowVectors) * kLanes);
      OPWELD_UNROLL
      for (int row = 0; row < kRows; ++row) {
        if (kLanes == 4) asm volatile("");  // or GCC loads all of a's values first, and spills NEON's accumulators
        const Vec a_value = splat(a[row][offset]);
        OPWELD_UNROLL
        for (int vector = 0; vector < kVectors; ++vector)
          sums[row * kVectors + vector] = multiply_add(a_value, weights[vector], sums[row * kVectors + vector]);
      }
      b += kStride;
      narrow_b += kNarrowVectors * kLanes;
    };
    constexpr int kIterations = kIsa == Isa::avx2 ? kUnroll : 1;
    int64_t k = 0;
    for (; k != kc % kIterations; ++k) accumulate(k);
    for (; k != kc; k += kIterations) {
      OPWELD_UNROLL
      for (int index = 0; index < kIterations; ++index) accumulate(k + index);
    }
    return b;
  }

  template <int kRows, int kVectors>
  [[gnu::noinline]] static void run_tiles(const ResidentGemmArgs& gemm, int64_t first_row, int64_t tile_count,
                                          Prefetch&) {
    constexpr int kWidth = kVectors * kLanes;
    const Epilogue& epilogue = gemm.epilogue;
    const int64_t end_column = gemm.panel_count * kWidth;
    for (; tile_count > 0; --tile_count, first_row += kRows) {
      const float* a[kRows];
      OPWELD_UNROLL
      for (int row = 0; row < kRows; ++row) a[row] = get_row<float>(gemm, first_row + row);
      const float* b = static_cast<const float*>(gemm.b);
      float* const c = gemm.c + first_row * gemm.c_stride;
      for (int64_t column = 0; column < end_column; column += kWidth) {
        Vec sums[kRows * kVectors];
        OPWELD_UNROLL
        for (int index = 0; index < kRows * kVectors; ++index)
          sums[index] = gemm.bias ? load(gemm.bias + column + index % kVectors * kLanes) : Vec{};
        b = accumulate_panel<kRows, kVectors>(sums, gemm, a, b);
        if (epilogue.addend)
          for_each_tile_vector<kRows, kVectors>(
              epilogue.addend + first_row * epilogue.addend_stride + column, epilogue.addend_stride, kWidth,
              [&](int index, const float* address, int) OPWELD_INLINED { sums[index] += load(address); });
        apply_activation<kVectors>(sums, epilogue, column);
        for_each_tile_vector<kRows, kVectors>(c + column, gemm.c_stride, kWidth,
                                              [&](int index, float* address, int)
                                                  OPWELD_INLINED { store(address, sums[index]); });
      }
    }
  }
};

}  // namespace

template <Isa>
void multiply_resident_panels(const ResidentGemmArgs& gemm) {
  if (gemm.k_offsets) return for_each_tile<ResidentTiles<true>>(gemm, gemm.kc);
  for_each_tile<ResidentTiles<false>>(gemm, gemm.kc);
}

OPWELD_INSTANTIATE(multiply_resident_panels);

}  // namespace opweld::simd
