// Ordinary dot products with the panels of paired.h, whose weights are unscaled in registers.
#include "ukernels/float_tiles.h"
#include "ukernels/paired.h"

namespace opweld::simd {
namespace {

// Requires gemm.b to point past the panel's header.
template <bool kBf16>
struct UnscaledWeights {
  using Args = GemmArgsWith<float>;  // the parameters are the factors per k
  static OPWELD_INLINE Vec load_vector(const Args& gemm, const float* row, int64_t k, int vector) {
    return load_weights<kBf16>(row, vector) * gemm.params[k] *
           load(static_cast<const PairedPanel*>(gemm.b)[-1].scales + vector * kLanes);
  }
};

// A sparse row has capacity for this many indices, followed by as many values.
constexpr int64_t get_sparse_capacity(int64_t kc) { return kc / 2; }

template <bool kBf16>
struct SparseTiles {
  static constexpr int kMaxVectors = kPairedVectors;
  static constexpr int get_max_mr(int) { return 1; }

  template <int, int kVectors>
  [[gnu::noinline]] static void run_tiles(const GemmArgsWith<float>& gemm, int64_t row, int64_t rows,
                                          Prefetch& prefetch) {
    for (; rows > 0; --rows, ++row) {
      const float* const header = static_cast<const float*>(gemm.a) + row * gemm.a_stride;
      const float* const values = header + kRowHeaderFloats + get_sparse_capacity(gemm.kc);
      const int32_t* const indices = reinterpret_cast<const int32_t*>(header + kRowHeaderFloats);
      const char *prefetch_address = prefetch.next, *const end = prefetch.next += prefetch.stride;
      Vec sums[kVectors] = {}, odd_sums[kVectors] = {};  // two independent dependency chains
      prefetch_tile<1, kVectors>(gemm, row);
      const auto accumulate = [&](Vec* chain, int position) OPWELD_INLINED {
        const float* const b =
            static_cast<const float*>(gemm.b) + indices[position] * (kBf16 ? kLanes : kVectors * kLanes);
        OPWELD_UNROLL
        for (int vector = 0; vector < kVectors; ++vector)
          chain[vector] += values[position] * UnscaledWeights<kBf16>::load_vector(gemm, b, indices[position], vector);
      };
      int position = reinterpret_cast<const PairedRow*>(header)->nonzero_count;
      for (; position > 1; position -= 2) {
        if (prefetch_address < end) {
          __builtin_prefetch(prefetch_address, 0, 2);
          prefetch_address += kCacheLine;
        }
        accumulate(sums, position - 1);
        accumulate(odd_sums, position - 2);
      }
      if (position) accumulate(sums, 0);
      for (int vector = 0; vector < kVectors; ++vector) sums[vector] += odd_sums[vector];
      for (; prefetch_address < end; prefetch_address += kCacheLine) __builtin_prefetch(prefetch_address, 0, 2);
      store_tile<1, kVectors>(sums, gemm, row);
    }
  }
};

// Returns the number of nonzeros, or -1 if they exceed the capacity.
int compress_row(float* target, const float* row, int64_t kc) {
  const int64_t capacity = get_sparse_capacity(kc);
  int count = 0;
  for (int64_t position = 0; position < kc; position += kLanes) {
    if (count + kLanes > capacity) return -1;
    const Vec values = load(row + position, min<int64_t>(kc - position, kLanes)),
              indices = (Vec)(make_lane_indices() + int(position));
#ifdef __AVX512F__
    const __mmask16 nonzero_mask = _mm512_cmpneq_ps_mask(values, Vec{});
    store(target + count, _mm512_maskz_compress_ps(nonzero_mask, indices));
    store(target + capacity + count, _mm512_maskz_compress_ps(nonzero_mask, values));
    count += __builtin_popcount(nonzero_mask);
#else
    for (int lane = 0; lane < kLanes; count += values[lane++] != 0) {
      target[count] = indices[lane];
      target[capacity + count] = values[lane];
    }
#endif
  }
  return count;
}

}  // namespace

template <Isa>
bool pack_sparse_rows(const GemmArgs& gemm) {
  // A nonzero costs about kNonzeroCost paired multiply-adds, and a row about kRowOverhead nonzeros.
  constexpr int kNonzeroCost = 5, kRowOverhead = 4;
  for (int64_t row = 0, cost = 0; row < gemm.rows; ++row) {
    float* const header = gemm.c + row * gemm.c_stride;
    const int count = compress_row(header + kRowHeaderFloats, get_block_row(gemm, row), gemm.kc);
    reinterpret_cast<PairedRow*>(header)->nonzero_count = count;
    cost += count + kRowOverhead;
    if (count < 0 || cost * kNonzeroCost > (row + 2) * gemm.kc) return false;
  }
  return true;
}

template <Isa>
void multiply_unpaired(const GemmArgs& args, const float* factors, bool bf16, bool is_sparse) {
  GemmArgsWith<float> gemm{args, factors};
  gemm.b = static_cast<const float*>(gemm.b) + kPanelHeaderFloats;
  if (is_sparse) return bf16 ? for_each_tile<SparseTiles<true>>(gemm, 1) : for_each_tile<SparseTiles<false>>(gemm, 1);
  if (gemm.k_offsets) gemm.a = static_cast<const float*>(gemm.a) + gemm.k_offsets[0];
  if (!bf16) return for_each_tile<FloatTiles<UnscaledWeights<false>, false, kPairedVectors>>(gemm, gemm.kc);
  gemm.b_stride = kLanes;
  for_each_tile<FloatTiles<UnscaledWeights<true>, false, kPairedVectors>>(gemm, gemm.kc);
}

OPWELD_INSTANTIATE(pack_sparse_rows);
OPWELD_INSTANTIATE(multiply_unpaired);

}  // namespace opweld::simd
