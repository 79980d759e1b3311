#include "ukernels/dot_gemm.h"

#include "ukernels/byte_dots.h"
#include "ukernels/tile.h"

namespace opweld::simd {
namespace {

constexpr int kNr = get_nr(kIsa);

using Sums = int32_t[kMaxMr][kNr];

// `b` is a copy of *b_address. With kFromMemory, the copy is not used, which frees its register.
template <Dot kDot, bool kFromMemory = false>
OPWELD_INLINE void accumulate_dot(IntVec& sum, IntVec a, IntVec b, [[maybe_unused]] IntVec ones,
                                  [[maybe_unused]] const int32_t* b_address = nullptr) {
  if constexpr (kDot == Dot::s16) accumulate_s16_dot(sum, a, b);
  if constexpr (kDot == Dot::u8s8_vnni) accumulate_u8s8_dot<true>(sum, a, b);
#ifdef __AVX2__
  if constexpr (kDot == Dot::bf16) asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  if constexpr (kDot == Dot::u8s8) {
    IntVec products, total = sum;
    if constexpr (kFromMemory)
      asm volatile("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(a), "m"(*reinterpret_cast<const IntVec*>(b_address)));
    else
      asm volatile("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
    asm volatile("vpmaddwd %2, %1, %1; vpaddd %1, %0, %0" : "+v"(total), "+v"(products) : "v"(ones));
    sum = total;
  }
#endif
}

// Multiplies the k-group at `offset` of each row by one row of a panel.
template <Dot kDot, int kRows, int kVectors>
OPWELD_INLINE void accumulate_k_group(IntVec (&sums)[kRows * kVectors], const uint8_t* const (&a)[kRows],
                                      int64_t offset, const int32_t* b, IntVec ones) {
  // Dot::u8s8 also needs registers for the activations, the products and a constant.
  constexpr bool kIsShortOfRegisters = (kRows + 1) * kVectors + 3 > get_register_count(kIsa);
  IntVec weights[kVectors];
  OPWELD_UNROLL
  for (int vector = 0; vector < kVectors; ++vector) weights[vector] = load(b + vector * kLanes);
  OPWELD_UNROLL
  for (int row = 0; row < kRows; ++row) {
    const IntVec k_group = broadcast_k_group(a[row] + offset);
    OPWELD_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      IntVec sum = sums[row * kVectors + vector];
      if (vector == 0)
        accumulate_dot<kDot, kIsShortOfRegisters>(sum, k_group, weights[vector], ones, b);
      else
        accumulate_dot<kDot>(sum, k_group, weights[vector], ones);
      sums[row * kVectors + vector] = sum;
    }
  }
}

#ifdef __AVX2__
// Computes a tile of Dot::u8s8 without its spills, chain by chain.
template <int kRows, int kVectors>
[[gnu::noinline]] void multiply_chains(IntVec (&totals)[kRows * kVectors], const GemmArgsWith<DotParams>& gemm,
                                       int64_t first_row, Prefetch& prefetch) {
  constexpr int kCount = kRows * kVectors, kWidth = kVectors * kLanes, kSteps = kChainBytes / 4;
  const DotParams& params = *gemm.params;
  const uint8_t* a[kRows];
  const int32_t* norms[kRows];
  OPWELD_UNROLL
  for (int row = 0; row < kRows; ++row) {
    a[row] = get_row<uint8_t>(gemm, first_row + row);
    norms[row] = params.chain_norms + size_t(a[row] - params.chain_origin) / kChainBytes;
  }
  OPWELD_UNROLL
  for (int index = 0; index < kCount; ++index) totals[index] = IntVec{};
  const int32_t* b = static_cast<const int32_t*>(gemm.b);
  const int32_t* limits = b + params.segment_count * params.k_groups * kWidth + kSpillsBytes / 4;
  const auto load_chains = [](const int32_t* source)
                               OPWELD_INLINED { return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(source)); };
  const int64_t prefetch_bytes = kSteps * min(prefetch.stride, kCacheLine);
  const char* prefetch_address = prefetch.next;
  for (int64_t segment = 0; segment < params.segment_count; ++segment)
    for (int64_t offset = gemm.k_offsets[segment], end = offset + 4 * params.k_groups; offset < end;) {
      __m256i max_norms = _mm256_setzero_si256();
      OPWELD_UNROLL
      for (int row = 0; row < kRows; ++row)
        max_norms = _mm256_max_epi32(max_norms, load_chains(norms[row] + size_t(offset) / kChainBytes));
      int exceeds_limit = _mm256_movemask_ps((__m256)_mm256_cmpgt_epi32(max_norms, load_chains(limits)));
      for (const int64_t last = min<int64_t>(end, offset + kChainPadding * kChainBytes); offset < last;
           offset += kChainBytes, b += kSteps * kWidth, exceeds_limit >>= 1, ++limits) {
        for (int64_t line = 0; line < prefetch_bytes; line += kCacheLine)
          __builtin_prefetch(prefetch_address + line, 0, 2);
        prefetch_address += prefetch_bytes;
        asm("" : "+r"(offset));  // or the compiler keeps an address for each row and step, on the stack
        if (exceeds_limit & 1) {
          asm volatile("" ::: "memory");  // or the compiler moves these loads in front of the branch
          const IntVec ones = load_s16_ones();
          IntVec sums[kCount];
          OPWELD_UNROLL
          for (int index = 0; index < kCount; ++index) sums[index] = totals[index];
          _Pragma("GCC unroll 2") for (int step = 0; step < kSteps; ++step)
              accumulate_k_group<Dot::u8s8, kRows, kVectors>(sums, a, offset + 4 * step, b + step * kWidth, ones);
          OPWELD_UNROLL
          for (int index = 0; index < kCount; ++index) totals[index] = sums[index];
        } else {
          IntVec sums[kCount];
          const auto get_address = [&](int row, int step) OPWELD_INLINED { return a[row] + offset + 4 * step; };
          multiply_in_16_bits<kRows, kVectors, kSteps, false>(sums, nullptr, b, get_address);
          OPWELD_UNROLL
          for (int index = 0; index < kCount; ++index) totals[index] += sums[index];
          asm volatile("" ::: "memory");  // or the compiler merges these stores with those of the other branch
        }
        asm volatile("" : "+m"(totals));
      }
    }
  prefetch.next = prefetch_address;
}
#endif

// Prevents contraction into an FMA, since the model's next quantization magnifies a difference in the last bit.
OPWELD_INLINE Vec prevent_fma(Vec product) {
  asm("" : OPWELD_VECTOR(product));
  return product;
}

// Quantizes get_value(row, offset), and adds the residual if there is one.
template <int kVectors, class GetValue>
OPWELD_INLINE void quantize_tile(const GemmArgs& gemm, const DotParams& params, int64_t first_row, int rows,
                                 GetValue get_value) {
  const int64_t stride = gemm.c_stride;
  const int columns = gemm.columns;
  const Vec low = splat(params.output_range.low), high = splat(params.output_range.high);
  const int32_t zero = params.output_range.zero;
  const float result_weight = params.result_weight, residual_weight = params.residual_weight,
              shift = params.residual_shift;
  const QuantizationRange sum_range = params.sum_range;
  uint8_t* target = reinterpret_cast<uint8_t*>(gemm.c) + first_row * stride;
  const uint8_t* const residual =
      params.residual ? params.residual + (gemm.first_row + first_row) * stride + gemm.first_column : nullptr;
  for (int row = 0; row < rows; ++row, target += stride) {
    OPWELD_UNROLL
    for (int offset = 0; offset < kVectors * kLanes; offset += kLanes) {
      const int lanes = offset == (kVectors - 1) * kLanes ? columns - offset : kLanes;
      IntVec quantized = clamp_and_round(get_value(row, offset), low, high);
      if (residual) {
        const Vec addend = to_floats(load_bytes(residual + row * stride + offset, lanes)) * residual_weight + shift;
        quantized = clamp_and_round(to_floats(quantized) * result_weight + addend, splat(sum_range.low),
                                    splat(sum_range.high)) +
                    sum_range.zero;
      } else {
        quantized += zero;
      }
      store_bytes(target + offset, quantized, lanes);
    }
  }
}

template <int kVectors, class GetValue>
OPWELD_INLINE void store_results(const GemmArgs& gemm, const DotParams& params, int64_t first_row, int rows,
                                 GetValue get_value) {
  if (!params.quantize_output) {
    const GemmArgs local_args = gemm;  // a copy, which no store can alias
    for (int row = 0; row < rows; ++row) {
      Vec values[kVectors];
      OPWELD_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) values[vector] = get_value(row, vector * kLanes);
      store_tile<1, kVectors>(values, local_args, first_row + row);
    }
    return;
  }
  if (!params.post_ops.count) return quantize_tile<kVectors>(gemm, params, first_row, rows, get_value);
  alignas(kCacheLine) float tile[kMaxMr][kNr];
  for (int row = 0; row < rows; ++row)
    for (int offset = 0; offset < kVectors * kLanes; offset += kLanes)
      store(tile[row] + offset, get_value(row, offset));
  apply_post_ops<kIsa>(params.post_ops, tile[0], kNr, gemm.first_row + first_row, gemm.first_column, rows,
                       gemm.columns);
  quantize_tile<kVectors>(gemm, params, first_row, rows, [&, factor = params.inverse_scale](int row, int offset) {
    return load(tile[row] + offset) * factor;
  });
}

template <int kVectors>
[[gnu::noinline, gnu::flatten]] void finalize_tile(const GemmArgsWith<DotParams>& gemm, Sums& sums, int64_t first_row,
                                                   int rows) {
  const DotParams& params = *gemm.params;
  const int64_t column = gemm.first_column, output_row = gemm.first_row + first_row;
  for (const auto& correction : params.corrections)
    for (int row = 0; correction.rows && row < rows; ++row) {
      const int32_t factor = correction.rows[gemm.group * correction.group_stride + output_row + row];
      for (int offset = 0; offset < kVectors * kLanes; offset += kLanes)
        store(sums[row] + offset, load(sums[row] + offset) - factor * load(correction.columns + column + offset));
    }
  if (!params.column_offsets)
    return store_results<kVectors>(gemm, params, first_row, rows,
                                   [&](int row, int offset) { return (Vec)load(sums[row] + offset); });
  const auto get_sum = [&, column_offsets = params.column_offsets + column](int row, int offset) {
    return load(sums[row] + offset) + load(column_offsets + offset);
  };
  if (!params.scales)
    return store_results<kVectors>(gemm, params, first_row, rows,
                                   [=](int row, int offset) { return (Vec)get_sum(row, offset); });
  const float *scales = params.scales + column, *bias = params.bias + column;
  if (const float* row_scales = params.row_scales)
    return store_results<kVectors>(gemm, params, first_row, rows, [=](int row, int offset) {
      // Rounds as with one scale, so that a request gives the same bits in a batch.
      return prevent_fma(to_floats(get_sum(row, offset)) * (load(scales + offset) * row_scales[output_row + row])) +
             load(bias + offset);
    });
  store_results<kVectors>(gemm, params, first_row, rows, [=](int row, int offset) {
    return prevent_fma(to_floats(get_sum(row, offset)) * load(scales + offset)) + load(bias + offset);
  });
}

template <Dot kDot>
struct DotTiles {
  static constexpr int kMaxVectors = kNr / kLanes;
  static constexpr int get_max_mr(int) { return kMaxMr; }

  template <int kRows, int kVectors>
  [[gnu::noinline]] static void run_tiles(const GemmArgsWith<DotParams>& gemm, int64_t first_row, int64_t tile_count,
                                          Prefetch& prefetch) {
    const DotParams& params = *gemm.params;
    for (; tile_count > 0; --tile_count, first_row += kRows) {
      if (!params.quantize_output) prefetch_tile<kRows, kVectors>(gemm, first_row);
      IntVec sums[kRows * kVectors];
      const uint8_t* a[kRows];
      OPWELD_UNROLL
      for (int row = 0; row < kRows; ++row)
        a[row] = get_row<uint8_t>(gemm, first_row + row) + (kDot == Dot::depthwise ? gemm.first_column : 0);
      const int32_t* b = static_cast<const int32_t*>(gemm.b);
      const IntVec ones = kDot == Dot::u8s8 ? load_s16_ones() : IntVec{};
      if (kDot == Dot::u8s8 && params.chain_norms) {
#ifdef __AVX2__
        IntVec totals[kRows * kVectors];
        multiply_chains<kRows, kVectors>(totals, gemm, first_row, prefetch);
        OPWELD_UNROLL
        for (int index = 0; index < kRows * kVectors; ++index) sums[index] = totals[index];
        b += params.segment_count * params.k_groups * kVectors * kLanes;
#endif
      } else {
        OPWELD_UNROLL
        for (int index = 0; index < kRows * kVectors; ++index) sums[index] = IntVec{};
        const char* prefetch_address = prefetch.next;
        const int64_t prefetch_stride = min(prefetch.stride, kCacheLine);
        int64_t segment = 0;
        do {  // do-while loops keep the accumulators in registers
          int64_t offset = gemm.k_offsets[segment];
          const int64_t end = offset + params.k_groups * 4;
          do {
            __builtin_prefetch(prefetch_address, 0, 2);
            if constexpr (kDot == Dot::depthwise) {
              OPWELD_UNROLL
              for (int index = 0; index < kRows * kVectors; ++index) {
                const int column = index % kVectors * kLanes,
                          lanes = index % kVectors == kVectors - 1 ? gemm.columns - column : kLanes;
                const IntVec inputs = load_bytes(a[index / kVectors] + offset + column, lanes);
                accumulate_s16_dot(sums[index], inputs, load(b + column));
              }
            } else {
              accumulate_k_group<kDot, kRows, kVectors>(sums, a, offset, b, ones);
            }
            b += kVectors * kLanes;
            prefetch_address += prefetch_stride;
          } while (kDot != Dot::depthwise && (offset += 4) < end);
        } while (++segment < params.segment_count);
        prefetch.next = prefetch_address;
      }
      if constexpr (kDot == Dot::u8s8) {
        const Spills& spills = *reinterpret_cast<const Spills*>(b);
        b = spills.entries;
        OPWELD_UNROLL
        for (int vector = 0; vector < kVectors; ++vector)
          for (int64_t remaining = spills.counts[vector]; remaining > 0; --remaining, b += kSpillHeaderSize + kLanes) {
            const int64_t offset = gemm.k_offsets[b[0]] + b[1];
            const IntVec weights = load(b + kSpillHeaderSize);
            OPWELD_UNROLL
            for (int row = 0; row < kRows; ++row)
              accumulate_dot<kDot>(sums[row * kVectors + vector], broadcast_k_group(a[row] + offset), weights, ones);
          }
      }
      alignas(kCacheLine) Sums tile_sums;
      OPWELD_UNROLL
      for (int index = 0; index < kRows * kVectors; ++index)
        store(tile_sums[index / kVectors] + index % kVectors * kLanes, sums[index]);
      finalize_tile<kVectors>(gemm, tile_sums, first_row, kRows);
    }
  }
};

// Instantiates only the kernels that this instruction set supports.
template <Dot kDot, bool kSupported>
OPWELD_INLINE void multiply_if_supported(const GemmArgsWith<DotParams>& gemm, Dot dot) {
  const DotParams& params = *gemm.params;
  if constexpr (kSupported)
    if (dot == kDot) for_each_tile<DotTiles<kDot>>(gemm, params.segment_count * params.k_groups);
}

}  // namespace

template <Isa>
void compute_chain_norms(int32_t* norms, const uint8_t* source, int64_t count) {
  int64_t chain = 0;
#ifdef __AVX2__
  // Each byte of a low or a high 16-bit lane becomes an int16.
  const __m256i low =
      _mm256_setr_epi64x(0x8005800480018000, 0x800d800c80098008, 0x8005800480018000, 0x800d800c80098008);
  const __m256i high = _mm256_add_epi16(low, _mm256_set1_epi16(2));
  for (; chain + 4 <= count; chain += 4) {
    const auto sum_squares = [&](__m256i selection) OPWELD_INLINED {
      __m256i squares[4];
      OPWELD_UNROLL
      for (int index = 0; index < 4; ++index) {
        const auto* const bytes = reinterpret_cast<const __m256i*>(source) + chain + index;
        const __m256i words = _mm256_shuffle_epi8(_mm256_loadu_si256(bytes), selection);
        squares[index] = _mm256_madd_epi16(words, words);
      }
      const __m256i sums =
          _mm256_hadd_epi32(_mm256_hadd_epi32(squares[0], squares[1]), _mm256_hadd_epi32(squares[2], squares[3]));
      return _mm_add_epi32(_mm256_castsi256_si128(sums), _mm256_extracti128_si256(sums, 1));
    };
    _mm_storeu_si128(reinterpret_cast<__m128i*>(norms + chain), _mm_max_epi32(sum_squares(low), sum_squares(high)));
  }
#endif
  for (; chain < count; ++chain) {
    int32_t sums[2] = {};
    const uint8_t* const bytes = source + chain * kChainBytes;
    for (int index = 0; index < kChainBytes; ++index) sums[index / 2 % 2] += bytes[index] * bytes[index];
    norms[chain] = max(sums[0], sums[1]);
  }
}

template <Isa>
void compute_chain_limits(int32_t* limits, const int32_t* panel, int64_t count, int64_t width) {
  constexpr int kSteps = kChainBytes / 4;
  for (int64_t chain = 0; chain < count; ++chain, panel += kSteps * width) {
    Vec max_norms = splat(1);
    for (int64_t column = 0; column < width; column += kLanes) {
      IntVec squares[4] = {};  // of the positive and the negative weights, in the low and in the high 16-bit lanes
      for (int step = 0; step < kSteps; ++step) {
        OPWELD_UNROLL
        for (int byte = 0; byte < 4; ++byte) {
          const IntVec weights = extract_signed_byte(load(panel + step * width + column), byte);
          squares[byte / 2 * 2] += weights * weights & (weights > 0);
          squares[byte / 2 * 2 + 1] += weights * weights & (weights < 0);
        }
      }
      for (const IntVec sums : squares) max_norms = max_vec(max_norms, to_floats(sums));
    }
    limits[chain] = 32767 * 32767 / static_cast<int32_t>(reduce_max_lanes(max_norms));
  }
}

template <Isa isa>
void multiply_dots(const GemmArgsWith<DotParams>& gemm, Dot dot) {
  multiply_if_supported<Dot::u8s8_vnni, isa != Isa::baseline>(gemm, dot);
  multiply_if_supported<Dot::u8s8, isa != Isa::baseline>(gemm, dot);
  multiply_if_supported<Dot::s16, true>(gemm, dot);
  multiply_if_supported<Dot::bf16, isa == Isa::avx512>(gemm, dot);
  multiply_if_supported<Dot::depthwise, true>(gemm, dot);
}

OPWELD_INSTANTIATE(compute_chain_norms);
OPWELD_INSTANTIATE(compute_chain_limits);
OPWELD_INSTANTIATE(multiply_dots);

}  // namespace opweld::simd
