#include "ukernels/block_gemm.h"

#include "ukernels/bytes.h"
#include "ukernels/gemv.h"

namespace opweld::simd {
namespace {

using ScaleType = BlockLayout::ScaleType;

constexpr int64_t kPrefetchDistance = 8 << 10,
                  kStreamPrefetchDistance = 512;  // in bytes, with one stream and with several
constexpr int kPanelVectors = get_nr(kIsa) / kLanes;

// Calls body(bits) with layout.bits as a constant.
template <class Body>
OPWELD_INLINE void dispatch_bits(const BlockLayout& layout, Body body) {
  if (layout.bits == 2) return body(Constant<2>{});
  layout.bits == 4 ? body(Constant<4>{}) : body(Constant<8>{});
}

template <class T>
OPWELD_INLINE T load_unaligned(const char* source) {
  T result;
  __builtin_memcpy(&result, source, sizeof result);
  return result;
}

// Loads a vector of scales or zero points, starting at `column`.
OPWELD_INLINE Vec load_scales(ScaleType type, const char* row, int64_t column) {
  if (type == ScaleType::f32) return load_unaligned<Vec>(row + column * 4);
  const char* source = row + column * 2;
#if defined(__AVX512F__)
  const __m256i bits16 = load_unaligned<__m256i>(source);
  return type == ScaleType::f16 ? (Vec)_mm512_cvtph_ps(bits16) : (Vec)((IntVec)_mm512_cvtepu16_epi32(bits16) << 16);
#elif defined(__AVX2__)
  const __m128i bits16 = load_unaligned<__m128i>(source);
  return type == ScaleType::f16 ? (Vec)_mm256_cvtph_ps(bits16) : (Vec)((IntVec)_mm256_cvtepu16_epi32(bits16) << 16);
#else
  using Uint16Vec = uint16_t __attribute__((vector_size(kLanes * 2)));  // float16 is not chosen without AVX2
  return (Vec)(__builtin_convertvector(load_unaligned<Uint16Vec>(source), IntVec) << 16);
#endif
}

OPWELD_INLINE void prefetch_next(Prefetch& prefetch, bool non_temporal) {
  for (int64_t offset = 0; offset < prefetch.stride; offset += kCacheLine)
    non_temporal ? __builtin_prefetch(prefetch.next + offset, 0, 0) : __builtin_prefetch(prefetch.next + offset, 0, 2);
  prefetch.next += prefetch.stride;
}

// Calls visit(k, vector, weights) for kVectors vectors of columns, and for k up to kc rounded up to a whole k-group.
template <int kBits, int kVectors, class Visit>
OPWELD_INLINE void for_each_weight_vector(const BlockLayout& layout, const char* group, int64_t width, int64_t kc,
                                          int column, Prefetch& prefetch, Visit visit) {
  constexpr int kGroupK = 32 / kBits;
  for (int64_t first = 0; first < kc; first += layout.group, group += layout.size() * width) {
    prefetch_next(prefetch, false);
    Vec scales[kVectors], zeros[kVectors];
    OPWELD_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const int64_t offset = column + vector * kLanes;
      scales[vector] = load_scales(layout.scale_type, group, offset);
      zeros[vector] = layout.has_zeros ? load_scales(layout.scale_type, group, width + offset) : splat(1 << kBits >> 1);
    }
    const char* k_groups = group + layout.header_size() * width + column * 4;
    for (int64_t k = first, last = min(first + layout.group, kc); k < last; k += kGroupK, k_groups += width * 4) {
      OPWELD_UNROLL
      for (int index = 0; index < kGroupK * kVectors; ++index) {
        const int k_index = index / kVectors, vector = index % kVectors;
        const IntVec values =
            load_unaligned<IntVec>(k_groups + vector * sizeof(Vec)) >> k_index * kBits & ((1 << kBits) - 1);
        visit(k + k_index, vector, (to_floats(values) - zeros[vector]) * scales[vector]);
      }
    }
  }
}

template <int kBits>
struct FloatTiles {
  static constexpr int kMaxVectors = kPanelVectors;
  static constexpr int get_max_mr(int) { return 4; }

  template <int kRows, int kVectors>
  [[gnu::noinline]] static void run_tiles(const GemmArgsWith<BlockLayout>& gemm, int64_t first, int64_t tile_count,
                                          Prefetch& prefetch) {
    const BlockLayout layout = *gemm.params;
    for (const int64_t stride = gemm.a_stride; tile_count > 0; --tile_count, first += kRows) {
      const float* const a = static_cast<const float*>(gemm.a) + first * stride;
      Vec sums[kRows * kVectors];
      OPWELD_UNROLL
      for (int index = 0; index < kRows * kVectors; ++index) sums[index] = Vec{};
      for_each_weight_vector<kBits, kVectors>(layout, static_cast<const char*>(gemm.b), kVectors * kLanes, gemm.kc, 0,
                                              prefetch, [&](int64_t k, int vector, Vec weights) OPWELD_INLINED {
                                                OPWELD_UNROLL
                                                for (int row = 0; row < kRows; ++row)
                                                  sums[row * kVectors + vector] += a[row * stride + k] * weights;
                                              });
      store_tile<kRows, kVectors>(sums, gemm, first);
    }
  }
};

template <class Tiles>
OPWELD_INLINE void multiply_tiles(const BlockLayout& layout, const GemmArgs& args, int k_per_iteration) {
  GemmArgsWith<BlockLayout> gemm{args, &layout};
  if (gemm.rows == 1) {  // the weights are read once, and the next panel is too distant to stay in cache
    gemm.prefetch_address = static_cast<const char*>(gemm.b) + kPrefetchDistance;
    gemm.prefetch_bytes = (gemm.kc + layout.group - 1) / layout.group * layout.size() * gemm.b_stride;
  }
  for_each_tile<Tiles>(gemm, (gemm.kc + k_per_iteration - 1) / k_per_iteration);
}

#ifdef __AVX2__

// Multiplies unsigned weights by signed activations. Without VNNI, a lane holds two 16-bit sums.
// The asm is volatile, or GCC reorders a tile's instructions and spills its accumulators.
template <bool kVnni>
OPWELD_INLINE void accumulate_dot(IntVec& sum, IntVec weights, IntVec a) {
  [[maybe_unused]] IntVec products;
  if constexpr (!kVnni)
    asm volatile("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(weights), "v"(a));
  else if constexpr (kIsa == Isa::avx512)
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(a));
  else
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(a));
}

OPWELD_INLINE IntVec add_int16_pairs(IntVec sums) {
  static const IntVec ones = IntVec{} + 0x10001;
  asm("vpmaddwd %1, %0, %0" : "+v"(sums) : "m"(ones));
  return sums;
}

template <int kBits, int kRowBlock, bool kVnni>
struct Int8Tiles {
  static constexpr int kMaxVectors = kPanelVectors;
  static constexpr int get_max_mr(int) { return kIsa == Isa::avx512 ? 6 : 5; }

  static OPWELD_INLINE const RowBlockParams& get_row_params(const char* a) {
    return *reinterpret_cast<const RowBlockParams*>(a + kRowBlock);
  }

  // Accumulates one block of the rows times the weights at `b`. With a loop here, GCC would spill the sums.
  template <int kRows, int kVectors>
  static OPWELD_INLINE void accumulate_row_block(Vec (&totals)[kRows * kVectors], const char* a, int64_t stride,
                                                 const char* b, const Vec (&scales)[kVectors]) {
    IntVec sums[kRows * kVectors];
    OPWELD_UNROLL
    for (int index = 0; index < kRows * kVectors; ++index)
      sums[index] = IntVec{} + (kVnni ? get_row_params(a + index / kVectors * stride).offset : 0);
    OPWELD_UNROLL
    for (int k_group = 0; k_group < kRowBlock / 4; ++k_group) {
      IntVec weights[kVectors];
      asm volatile("" : "+r"(b));  // reloads a k-group for its higher bits, since no register is free to retain it
      OPWELD_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const IntVec packed = load_unaligned<IntVec>(b + (k_group * kBits / 8 * kVectors + vector) * sizeof(Vec));
        weights[vector] =
            kBits == 8 ? packed : packed >> k_group % (8 / kBits) * kBits & ((1 << kBits) - 1) * 0x01010101;
      }
      OPWELD_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const IntVec a_values = IntVec{} + load_unaligned<int32_t>(a + row * stride + 4 * k_group);
        OPWELD_UNROLL
        for (int vector = 0; vector < kVectors; ++vector)
          accumulate_dot<kVnni>(sums[row * kVectors + vector], weights[vector], a_values);
      }
    }
    OPWELD_UNROLL
    for (int index = 0; index < kRows * kVectors; ++index) {
      const RowBlockParams& current = get_row_params(a + index / kVectors * stride);
      const IntVec sum = kVnni ? sums[index] : add_int16_pairs(sums[index]) + current.offset;
      totals[index] += to_floats(sum) * (scales[index % kVectors] * current.scale);
    }
  }

  // Loads the scales, and (default zero point - zero point) * scale, which multiplies a row's sum.
  template <int kVectors>
  static OPWELD_INLINE void load_group(const BlockLayout& layout, const char* group, Vec (&scales)[kVectors],
                                       Vec (&zero_corrections)[kVectors]) {
    OPWELD_UNROLL
    for (int vector = 0; vector < kVectors; ++vector)
      scales[vector] = load_scales(layout.scale_type, group, vector * kLanes);
    for (int vector = 0; layout.has_zeros && vector < kVectors; ++vector) {
      const Vec zeros = load_scales(layout.scale_type, group, (kVectors + vector) * kLanes);
      zero_corrections[vector] =
          (splat(1 << kBits >> 1) - zeros) * load_scales(layout.scale_type, group, vector * kLanes);
    }
  }

  template <int kStreams, int kVectors>
  [[gnu::noinline]] static void run_streams(const BlockLayout layout, const GemvArgs& gemm) {
    constexpr int kBlockBytes = kRowBlock * kBits / 8 * kVectors * kLanes;
    const char* a = static_cast<const char*>(gemm.a);
    Vec totals[kStreams][kVectors] = {};
    for (int64_t k = 0, group = 0, offset = 0; k < gemm.kc; k += kRowBlock, a += kRowBlock + sizeof(RowBlockParams)) {
      if ((k & (layout.group - 1)) == 0) {
        group = offset;
        offset += layout.header_size() * kVectors * kLanes;
      }
      for (int stream = 0; stream < kStreams; ++stream) {
        Vec scales[kVectors], zero_corrections[kVectors];
        OPWELD_UNROLL
        for (int line = 0; line <= kBlockBytes; line += kCacheLine)
          __builtin_prefetch(gemm.b[stream] + offset + kStreamPrefetchDistance + line, 0, 2);
        load_group(layout, gemm.b[stream] + group, scales, zero_corrections);
        for (int vector = 0; layout.has_zeros && vector < kVectors; ++vector)
          totals[stream][vector] += zero_corrections[vector] * get_row_params(a).sum;
        accumulate_row_block<1, kVectors>(totals[stream], a, 0, gemm.b[stream] + offset, scales);
      }
      offset += kBlockBytes;
    }
    store_streams<kStreams>(totals, gemm);
  }

  template <int kRows, int kVectors>
  [[gnu::noinline]] static void run_tiles(const GemmArgsWith<BlockLayout>& gemm, int64_t first, int64_t tile_count,
                                          Prefetch& shared_prefetch) {
    constexpr int64_t kWidth = kVectors * kLanes;
    const BlockLayout layout = *gemm.params;
    const int64_t stride = gemm.a_stride * 4, header_bytes = layout.header_size() * kWidth;
    Prefetch prefetch = shared_prefetch;
    for (; tile_count > 0; --tile_count, first += kRows) {
      const char *a = static_cast<const char*>(gemm.a) + first * stride, *b = static_cast<const char*>(gemm.b);
      Vec totals[kRows * kVectors], scales[kVectors], zero_corrections[kVectors];
      OPWELD_UNROLL
      for (int index = 0; index < kRows * kVectors; ++index) totals[index] = Vec{};
      prefetch_tile<kRows, kVectors>(gemm, first);
      for (int64_t k = 0; k < gemm.kc;
           k += kRowBlock, a += kRowBlock + sizeof(RowBlockParams), b += kRowBlock * kBits / 8 * kWidth) {
        prefetch_next(prefetch, kRows == 1 && layout.use_non_temporal_prefetch);
        if ((k & (layout.group - 1)) == 0) {
          load_group(layout, b, scales, zero_corrections);
          b += header_bytes;
        }
        if (layout.has_zeros) {
          OPWELD_UNROLL
          for (int index = 0; index < kRows * kVectors; ++index)
            totals[index] += zero_corrections[index % kVectors] * get_row_params(a + index / kVectors * stride).sum;
        }
        if constexpr (kRows > 2)
          asm volatile("" : "+m"(totals), "+m"(scales));  // frees the registers for the integer sums
        accumulate_row_block<kRows, kVectors>(totals, a, stride, b, scales);
        if constexpr (kRows > 2) asm volatile("" : "+m"(totals));
      }
      Vec results[kRows * kVectors];
      OPWELD_UNROLL
      for (int index = 0; index < kRows * kVectors; ++index) results[index] = totals[index];
      store_tile<kRows, kVectors>(results, gemm, first);
    }
    shared_prefetch = prefetch;
  }
};

// Calls body(tiles) with the Int8Tiles for this layout.
template <class Body>
OPWELD_INLINE void with_int8_tiles(const BlockLayout& layout, bool vnni, Body body) {
  const auto with_row_block = [&](auto block) {
    dispatch_bits(layout, [&](auto bits) {
      constexpr int kRowBlock = decltype(block)::value;
      if constexpr (bits.value < 8)
        if (!vnni) return body(Int8Tiles<bits.value, kRowBlock, false>{});
      body(Int8Tiles<bits.value, kRowBlock, true>{});
    });
  };
  layout.row_block_size() == 16 ? with_row_block(Constant<16>{}) : with_row_block(Constant<32>{});
}

// One shift extracts a weight from each byte of a k-group: those whose k are 8 / kBits apart. Returns the vector at
// `index` of the activations in that order. With 2 bits, the 16 activations of a k-group may span two vectors.
template <int kBits>
OPWELD_INLINE Vec reorder_activations(const Vec* values, int index) {
  constexpr int kGroupK = 32 / kBits, kVectors = kGroupK > kLanes ? 2 : 1;
  const IntVec positions = make_lane_indices() + index % kVectors * kLanes;
  const IntVec order = (positions & -kGroupK) | (positions & 3) * (8 / kBits) | (positions & (kGroupK - 1)) >> 2;
  const Vec* const first = values + index / kVectors * kVectors;
  return shuffle(first[0], first[kVectors - 1], order);
}

template <int kBits, int kRowBlock>
[[gnu::flatten]] void quantize_rows(const GemmArgs& gemm) {
  constexpr int kVectors = kRowBlock / kLanes;
  constexpr float kMinMagnitude = 1e-36f;                                                 // keeps the factor finite
  const auto max_magnitude = [](Vec a, Vec b) { return (IntVec)a > (IntVec)b ? a : b; };  // orders NaN above infinity
  for (int64_t row = 0; row < gemm.rows; ++row) {
    const float* x = static_cast<const float*>(gemm.a) + row * gemm.a_stride;
    uint8_t* target = reinterpret_cast<uint8_t*>(gemm.c + row * gemm.c_stride);
    for (int64_t remaining = gemm.kc; remaining > 0;
         remaining -= kRowBlock, x += kRowBlock, target += kRowBlock + sizeof(RowBlockParams)) {
      Vec values[kVectors], magnitudes = splat(kMinMagnitude);
      OPWELD_UNROLL
      for (int offset = 0; offset < kRowBlock; offset += kLanes) {
        const Vec current = remaining >= kRowBlock
                                ? load(x + offset)
                                : load(x + offset, max<int>(min<int>(remaining - offset, kLanes), 0));
        values[offset / kLanes] = current;
        magnitudes = max_magnitude(magnitudes, abs(current));
      }
      const float magnitude = reduce_lanes(magnitudes, max_magnitude), scale = magnitude * (1.0f / 127),
                  factor = 127 / magnitude;
      IntVec sums{};
      OPWELD_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        const IntVec bytes = round_to_int(reorder_activations<kBits>(values, vector) * factor);
        store_bytes(target + vector * kLanes, bytes, kLanes);
        sums += bytes;
      }
      const Vec sum = splat(reduce_add_lanes(to_floats(sums)));
      const RowBlockParams params{scale, sum[0] * scale, -round_to_int(sum)[0] * (1 << kBits >> 1)};
      __builtin_memcpy(target + kRowBlock, &params, sizeof params);
    }
  }
}

#endif

}  // namespace

template <Isa>
[[gnu::flatten]] void dequantize_blocks(const BlockLayout& layout, float* target, const char* panel, int64_t width,
                                        int64_t kc, int first_column, int columns) {
  Prefetch none{panel, 0};
  for (int column = 0; column < columns; column += kLanes) {
    const auto store_weights = [=](int64_t k, int, Vec weights) {
      if (k < kc) store(target + k * columns + column, weights);
    };
    dispatch_bits(layout, [&](auto bits) {
      for_each_weight_vector<bits.value, 1>(layout, panel, width, kc, first_column + column, none, store_weights);
    });
  }
}

template <Isa>
void multiply_blocks(const BlockLayout& layout, const GemmArgs& gemm) {
  dispatch_bits(layout, [&](auto bits) { multiply_tiles<FloatTiles<bits.value>>(layout, gemm, layout.group); });
}

template <Isa>
void quantize_row_blocks([[maybe_unused]] const BlockLayout& layout, [[maybe_unused]] const GemmArgs& gemm) {
#ifdef __AVX2__
  dispatch_bits(layout, [&](auto bits) {
    layout.row_block_size() == 16 ? quantize_rows<bits.value, 16>(gemm) : quantize_rows<bits.value, 32>(gemm);
  });
#endif
}

template <Isa>
void multiply_blocks_int8([[maybe_unused]] const BlockLayout& layout, [[maybe_unused]] bool vnni,
                          [[maybe_unused]] const GemmArgs& gemm) {
#ifdef __AVX2__
  with_int8_tiles(layout, vnni,
                  [&](auto tiles) { multiply_tiles<decltype(tiles)>(layout, gemm, layout.row_block_size()); });
#endif
}

template <Isa>
void multiply_vector_int8([[maybe_unused]] const BlockLayout& layout, [[maybe_unused]] bool vnni,
                          [[maybe_unused]] const GemvArgs& gemm) {
#ifdef __AVX2__
  with_int8_tiles(layout, vnni, [&](auto tiles) {
    dispatch_streams(gemm, [&](auto streams, auto vectors) {
      decltype(tiles)::template run_streams<streams.value, vectors.value>(layout, gemm);
    });
  });
#endif
}

OPWELD_INSTANTIATE(dequantize_blocks);
OPWELD_INSTANTIATE(multiply_blocks);
OPWELD_INSTANTIATE(quantize_row_blocks);
OPWELD_INSTANTIATE(multiply_blocks_int8);
OPWELD_INSTANTIATE(multiply_vector_int8);

}  // namespace opweld::simd
