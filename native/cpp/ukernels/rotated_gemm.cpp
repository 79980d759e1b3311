#include "ukernels/rotated_gemm.h"

#include "ukernels/byte_dots.h"
#include "ukernels/tile.h"

namespace opweld::simd {
namespace {

constexpr int kChainSize = kRotatedKGroups / kRotatedChains;

template <RotatedDot kDot>
struct RotatedTiles {
  static constexpr int kMaxVectors = get_nr(kIsa) / kLanes;
  static constexpr int get_max_mr(int) { return kMaxMr; }

  template <int kRows, int kVectors>
  [[gnu::noinline]] static void run_tiles(const GemmArgs& gemm, int64_t first_row, int64_t tile_count,
                                          Prefetch& prefetch) {
    constexpr int kCount = kRows * kVectors, kWidth = kVectors * kLanes;
    const int64_t block_count = count_rotated_blocks(gemm.kc);
    for (; tile_count > 0; --tile_count, first_row += kRows) {
      prefetch_tile<kRows, kVectors>(gemm, first_row);
      Vec totals[kCount];  // in memory, since the integer sums take the registers
      OPWELD_UNROLL
      for (int index = 0; index < kCount; ++index) totals[index] = Vec{};
      const uint8_t* a[kRows];
      OPWELD_UNROLL
      for (int row = 0; row < kRows; ++row)
        a[row] = reinterpret_cast<const uint8_t*>(get_row<float>(gemm, first_row + row));
      const int32_t* b = static_cast<const int32_t*>(gemm.b);
      const char* prefetch_address = prefetch.next;
      const int64_t prefetch_stride = prefetch.stride;
      const auto prefetch_weights = [&]() OPWELD_INLINED {
        __builtin_prefetch(prefetch_address, 0, 2);
        for (int64_t offset = kCacheLine; __builtin_expect(offset < prefetch_stride, 0); offset += kCacheLine)
          __builtin_prefetch(prefetch_address + offset, 0, 2);
        prefetch_address += prefetch_stride;
      };
      for (int64_t block = 0; block < block_count; ++block) {
        const int64_t block_offset = 4 * (gemm.k_offsets ? gemm.k_offsets[block] : block * kRotatedBlockFloats);
        asm("" : "+m"(totals));
        const float* const scales = reinterpret_cast<const float*>(b) + (get_rotated_block_rows(kDot) - 1) * kWidth;
        const auto add_to_total = [&](int index, IntVec sum) OPWELD_INLINED {
          const float row_scale = reinterpret_cast<const float*>(a[index / kVectors] + block_offset)[kRotatedKGroups];
          totals[index] += to_floats(sum) * load(scales + index % kVectors * kLanes) * row_scale;
        };
        IntVec sums[kCount];
        if constexpr (kDot == RotatedDot::sums_16) {
#ifdef __AVX2__
          for (int64_t chain = 0;; ++chain) {
            prefetch_weights();
            asm("" : "+r"(chain));  // keeps the loop rolled: its body fits in the micro-op cache only once
            const auto get_address = [&](int row, int step) OPWELD_INLINED {
              return a[row] + (block_offset + 4 * chain) + 4 * kRotatedChains * step;
            };
            IntVec chain_sums[kCount];
            multiply_in_16_bits<kRows, kVectors, kChainSize, true>(chain_sums, b, b + kWidth, get_address);
            b += (1 + kChainSize) * kWidth;
            if (chain > 0) {
              OPWELD_UNROLL
              for (int index = 0; index < kCount; ++index) chain_sums[index] += sums[index];
            }
            if (chain == kRotatedChains - 1) {
              OPWELD_UNROLL
              for (int index = 0; index < kCount; ++index) add_to_total(index, chain_sums[index]);
              break;
            }
            OPWELD_UNROLL
            for (int index = 0; index < kCount; ++index) sums[index] = chain_sums[index];
            asm volatile("" : "+m"(sums));
          }
#endif
        } else {
          OPWELD_UNROLL
          for (int index = 0; index < kCount; ++index) sums[index] = load(b + index % kVectors * kLanes);
          b += kWidth;
          _Pragma("GCC unroll 1") for (int chain = 0; chain < kRotatedChains; ++chain) {
            prefetch_weights();
            _Pragma("GCC unroll 1") for (int k_group = chain; k_group < kRotatedKGroups; k_group += kRotatedChains) {
              OPWELD_UNROLL
              for (int index = 0; index < kCount; ++index)
                accumulate_u8s8_dot<kDot == RotatedDot::vnni>(
                    sums[index], broadcast_k_group(a[index / kVectors] + block_offset + 4 * k_group),
                    load(b + index % kVectors * kLanes));
              b += kWidth;
            }
          }
          OPWELD_UNROLL
          for (int index = 0; index < kCount; ++index) add_to_total(index, sums[index]);
        }
        b += kWidth;
      }
      prefetch.next = prefetch_address;
      Vec results[kCount];
      OPWELD_UNROLL
      for (int index = 0; index < kCount; ++index) results[index] = totals[index];
      store_tile<kRows, kVectors>(results, gemm, first_row);
    }
  }
};

}  // namespace

template <Isa isa>
void multiply_rotated(const GemmArgs& gemm, RotatedDot dot) {
  const int64_t chains = count_rotated_blocks(gemm.kc) * kRotatedChains;
  if constexpr (isa != Isa::baseline) {
    if (dot == RotatedDot::sums_16) return for_each_tile<RotatedTiles<RotatedDot::sums_16>>(gemm, chains);
    if (dot == RotatedDot::vnni) return for_each_tile<RotatedTiles<RotatedDot::vnni>>(gemm, chains);
  }
  for_each_tile<RotatedTiles<RotatedDot::emulated_vnni>>(gemm, chains);
}

OPWELD_INSTANTIATE(multiply_rotated);

}  // namespace opweld::simd
