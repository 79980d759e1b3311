#include "ukernels/int16_gemm.h"

#include "ukernels/gemv.h"
#include "ukernels/int16_vec.h"

namespace opweld::simd {
namespace {

constexpr int kGroupPairs = kInt16GroupSize / 2;

OPWELD_INLINE const Int16Row& get_header(const GemmArgs& gemm, int64_t row) {
  return *reinterpret_cast<const Int16Row*>(static_cast<const float*>(gemm.a) + row * gemm.a_stride);
}

OPWELD_INLINE const int32_t* get_pairs(const Int16Row& header) { return reinterpret_cast<const int32_t*>(&header + 1); }

OPWELD_INLINE int64_t count_pairs(int64_t kc) { return get_padded_k(kc) / 2; }

// The scales are applied one after the other, since their product may overflow or underflow.
OPWELD_INLINE Vec add_scaled(Vec total, IntVec sum, Vec column_scales, float row_scale) {
  return to_floats(sum) * column_scales * row_scale + total;
}

// The int32 sum of a group with several infinities has one sign, but their products may have both. This adds each
// product separately, which makes such a total NaN and changes no other.
[[gnu::noinline]] void add_infinite_products(Vec* totals, int vectors, const Int16Row& header, const void* panel,
                                             int64_t kc) {
  for (int64_t k = 0; k < kc; ++k) {
    const int64_t group = k / kInt16GroupSize;
    if (header.scales[group] != kInfinity) continue;
    const auto get_levels = [&](IntVec pairs) { return k % 2 ? get_high_shorts(pairs) : get_low_shorts(pairs); };
    const int32_t sign = get_levels(IntVec{} + get_pairs(header)[k / 2])[0];
    const IntVec* const weights = static_cast<const IntVec*>(panel) + (2 * (group + 1) + k / 2) * vectors;
    for (int vector = 0; sign && vector < vectors; ++vector)
      totals[vector] += to_floats(get_levels(weights[vector]) * sign) * kInfinity;
  }
}

template <Int16Method kMethod>
struct Int16Tiles {
  static constexpr bool kIsPaired = kMethod == Int16Method::paired;
  static constexpr int kMaxVectors = get_nr(kIsa) / kLanes;
  static constexpr int get_max_mr(int) { return get_int16_mr(kMethod); }

  // Multiplies four values of k: the two pairs of each row that start at `a`, by two rows of b.
  template <int kRows, int kVectors>
  static OPWELD_INLINE void accumulate_step(IntVec (&sums)[kRows * kVectors], const int32_t* a, int64_t a_stride,
                                            const IntVec* b) {
    OPWELD_UNROLL
    for (int half = 0; half < (kIsPaired ? 1 : 2); ++half) {
      OPWELD_UNROLL
      for (int index = 0; index < kRows * kVectors; ++index) {
        const int32_t* const pairs = a + index / kVectors * a_stride;
        const IntVec* const weights = b + index % kVectors;
        if constexpr (kIsPaired) {
          sums[index] = accumulate_products(sums[index], add_shorts(IntVec{} + pairs[0], weights[kVectors]),
                                            add_shorts(IntVec{} + pairs[1], weights[0]));
        } else {
          sums[index] = accumulate_vnni(sums[index], IntVec{} + pairs[half], weights[half * kVectors]);
        }
      }
    }
  }

  template <int kRows, int kVectors>
  [[gnu::noinline]] static void run_tiles(const GemmArgs& gemm, int64_t first_row, int64_t tile_count,
                                          Prefetch& shared_prefetch) {
    constexpr int kCount = kRows * kVectors;
    const IntVec* const panel = static_cast<const IntVec*>(gemm.b);
    const IntVec* const panel_end = panel + get_int16_panel_words(gemm.kc, kVectors);
    const int64_t a_stride = gemm.a_stride;
    const bool has_infinity = get_header(gemm, gemm.rows - 1).has_infinity;
    Prefetch prefetch = shared_prefetch;
    for (; tile_count > 0; --tile_count, first_row += kRows) {
      prefetch_tile<kRows, kVectors>(gemm, first_row);
      Vec totals[kCount];
      OPWELD_UNROLL
      for (int index = 0; index < kCount; ++index) totals[index] = Vec{};
      asm("" : "+m"(totals));
      const Int16Row& header = get_header(gemm, first_row);
      const float* row_scales = header.scales;
      const int32_t* row_corrections = header.corrections;
      const int32_t* a = get_pairs(header);
      const IntVec* b = panel;
      do {
        const IntVec *const scales = b, *const corrections = b + kVectors;
        b += 2 * kVectors;
        const IntVec* const group_end = b + min<int64_t>(panel_end - b, kGroupPairs * kVectors);
        IntVec sums[kCount];
        OPWELD_UNROLL
        for (int index = 0; index < kCount; ++index)
          sums[index] =
              kIsPaired ? corrections[index % kVectors] + row_corrections[index / kVectors * a_stride] : IntVec{};
        do {
          prefetch_unrolled(prefetch.next, prefetch.stride);
          OPWELD_UNROLL
          for (int step = 0; step < kInt16Kr / 4; ++step, a += 2, b += 2 * kVectors)
            accumulate_step<kRows, kVectors>(sums, a, a_stride, b);
        } while (b != group_end);
        OPWELD_UNROLL
        for (int row = 0; row < kRows; ++row) {
          const float row_scale = row_scales[row * a_stride];
          OPWELD_UNROLL
          for (int vector = 0, index = row * kVectors; vector < kVectors; ++vector, ++index)
            totals[index] = add_scaled(totals[index], sums[index], (Vec)scales[vector], row_scale);
        }
        asm("" : "+m"(totals));  // the sums need all registers
        ++row_scales;
        ++row_corrections;
      } while (b != panel_end);
      if (__builtin_expect(has_infinity, 0))
        for (int row = 0; row < kRows; ++row)
          add_infinite_products(totals + row * kVectors, kVectors, get_header(gemm, first_row + row), panel, gemm.kc);
      Vec results[kCount];  // in registers
      OPWELD_UNROLL
      for (int index = 0; index < kCount; ++index) results[index] = totals[index];
      store_tile<kRows, kVectors>(results, gemm, first_row);
    }
    shared_prefetch = prefetch;
  }
};

// The GEMV is bound by memory, so one instruction sequence serves all methods.
template <int kStreams, int kVectors>
[[gnu::noinline]] void multiply_streams(const GemvArgs& gemv) {
  constexpr int kCount = kStreams * kVectors, kWidth = kVectors * kLanes;
  const Int16Row& header = *static_cast<const Int16Row*>(gemv.a);
  const int64_t pair_count = count_pairs(gemv.kc);
  const auto get_weights = [&](int index, int64_t row) OPWELD_INLINED {
    return reinterpret_cast<const int32_t*>(gemv.b[index / kVectors]) + row * kWidth + index % kVectors * kLanes;
  };
  Vec totals[kStreams][kVectors] = {};
  for (int64_t group = 0, pair = 0; pair < pair_count; ++group) {
    IntVec sums[kCount] = {};
    for (const int64_t end = min(pair + kGroupPairs, pair_count); pair < end; ++pair) {
      const IntVec a = IntVec{} + get_pairs(header)[pair];
      OPWELD_UNROLL
      for (int index = 0; index < kCount; ++index)
        sums[index] += multiply_pairs(a, load(get_weights(index, 2 * (group + 1) + pair)));
    }
    OPWELD_UNROLL
    for (int index = 0; index < kCount; ++index) {
      Vec& total = totals[index / kVectors][index % kVectors];
      total = add_scaled(total, sums[index], (Vec)load(get_weights(index, group * (kGroupPairs + 2))),
                         header.scales[group]);
    }
  }
  for (int stream = 0; header.has_infinity && stream < kStreams; ++stream)
    add_infinite_products(totals[stream], kVectors, header, gemv.b[stream], gemv.kc);
  store_streams<kStreams>(totals, gemv);
}

}  // namespace

template <Isa isa>
void multiply_int16_panel(const GemmArgs& gemm, Int16Method method) {
  const int64_t iterations = get_padded_k(gemm.kc) / kInt16Kr;
  if (method == Int16Method::paired)
    for_each_tile<Int16Tiles<Int16Method::paired>>(gemm, iterations);
  else if constexpr (isa != Isa::baseline)
    for_each_tile<Int16Tiles<Int16Method::vnni>>(gemm, iterations);
}

template <Isa>
void multiply_int16_vector(const GemvArgs& gemv) {
  dispatch_streams(gemv, [&](auto streams, auto vectors) { multiply_streams<streams.value, vectors.value>(gemv); });
}

OPWELD_INSTANTIATE(multiply_int16_panel);
OPWELD_INSTANTIATE(multiply_int16_vector);

}  // namespace opweld::simd
