// Calls no inline function of another file: the linker could keep this instruction set's copy for all callers.
#include "ukernels.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace trees {
namespace {

#if defined(__AVX512BW__)
constexpr int kWidth = 64;
#elif defined(__AVX2__)
constexpr int kWidth = 32;
#else
constexpr int kWidth = 16;
#endif
constexpr int64_t kVectors = kTileRows / kWidth;

using Bytes = uint8_t __attribute__((vector_size(kWidth), may_alias));
using SignedBytes = int8_t __attribute__((vector_size(kWidth)));

template <bool kIsFullTile>
void blend_tile(const Blend* blends, int64_t count, const Bytes* planes, Bytes* slots, int64_t vectors) {
  for (int64_t index = 0; index < count; ++index) {
    const Blend blend = blends[index];
    const Bytes *plane = planes + blend.test.plane * kVectors, *low = slots + blend.low * kVectors,
                *high = slots + blend.high * kVectors;
    Bytes* result = slots + blend.result * kVectors;
#pragma GCC unroll 8
    for (int64_t i = 0; i < (kIsFullTile ? kVectors : vectors); ++i)
      result[i] = SignedBytes(plane[i] + blend.test.shift) > blend.test.bound ? high[i] + blend.low_leaf_count : low[i];
  }
}

void apply_blends(const Blend* blends, int64_t count, const uint8_t* planes, uint8_t* slots, int64_t rows) {
  const int64_t vectors = (rows + kWidth - 1) / kWidth;
  (vectors == kVectors ? blend_tile<true> : blend_tile<false>)(blends, count, reinterpret_cast<const Bytes*>(planes),
                                                               reinterpret_cast<Bytes*>(slots), vectors);
}

void compute_parity(const ByteTest* tests, int64_t count, const uint8_t* planes, uint8_t* result, int64_t rows) {
  constexpr int kUnroll = 4;
  for (int64_t row = 0; row < rows; row += kUnroll * kWidth) {
    SignedBytes odd[kUnroll] = {};
    for (const ByteTest* test = tests; test < tests + count; ++test) {
      const Bytes* plane = reinterpret_cast<const Bytes*>(planes + test->plane * kTileRows + row);
      for (int i = 0; i < kUnroll; ++i) odd[i] ^= SignedBytes(plane[i] + test->shift) > test->bound;
    }
    for (int i = 0; i < kUnroll; ++i) reinterpret_cast<Bytes*>(result + row)[i] = Bytes(odd[i]) & 1;
  }
}

#ifdef __AVX2__
constexpr int kFloats = kWidth / 4, kLeavesPerPermute = kWidth == 64 ? 32 : 8, kMaxPermutes = kMaxPermutedLeaves / 32;
using Floats = float __attribute__((vector_size(kWidth), aligned(4), may_alias));
using Integers = int32_t __attribute__((vector_size(kWidth)));

template <int kLeaves>
[[gnu::always_inline]] inline Floats lookup_values(const float* values, Integers leaves) {
  if constexpr (kLeaves > kLeavesPerPermute) {
    return (leaves & kLeaves / 2) == 0 ? lookup_values<kLeaves / 2>(values, leaves)
                                       : lookup_values<kLeaves / 2>(values + kLeaves / 2, leaves);
  } else {
#ifdef __AVX512F__
    return _mm512_permutex2var_ps(_mm512_loadu_ps(values), __m512i(leaves), _mm512_loadu_ps(values + 16));
#else
    return _mm256_permutevar8x32_ps(_mm256_loadu_ps(values), __m256i(leaves));
#endif
  }
}

// Returns the number of rows processed.
template <int kLeaves, class Sum>
int64_t add_by_permutes(const float* __restrict values, int leaf_count, const uint8_t* leaves, Sum* __restrict sums,
                        int64_t rows) {
  if (leaf_count > kLeaves) {
    if constexpr (kLeaves < kMaxPermutes * kLeavesPerPermute)
      return add_by_permutes<2 * kLeaves>(values, leaf_count, leaves, sums, rows);
    return 0;
  }
  int64_t row = 0;
  for (; row + kFloats <= rows; row += kFloats) {
#ifdef __AVX512F__
    const auto indices =
        Integers(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(leaves + row))));
#else
    const auto indices =
        Integers(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(leaves + row))));
#endif
    typedef Sum Vector __attribute__((vector_size(kFloats * sizeof(Sum)), aligned(sizeof(Sum)), may_alias));
    *reinterpret_cast<Vector*>(sums + row) += __builtin_convertvector(lookup_values<kLeaves>(values, indices), Vector);
  }
  return row;
}
#endif

template <class Sum>
void accumulate_values(const float* __restrict values, [[maybe_unused]] int leaf_count,
                       const uint8_t* __restrict leaves, Sum* __restrict sums, int64_t rows) {
  int64_t row = 0;
#ifdef __AVX2__
  row = add_by_permutes<kLeavesPerPermute>(values, leaf_count, leaves, sums, rows);
#endif
  for (; row < rows; ++row) sums[row] += values[leaves[row]];
}

template <bool kIsMinWidth>
void add_table_rows(const float* table, int64_t width, const Cursor* cursors, int64_t count, double* sums) {
  constexpr int64_t kPrefetchDistance = 16, kFloatsPerLine = 16;
  if (kIsMinWidth) width = kRowAlignment;
  for (int64_t index = 0; index < count; ++index) {
    const float* __restrict source = table + cursors[index].node_index * width;
    double* __restrict destination = sums + cursors[index].row * width;
    const float* prefetch_address =
        table + cursors[index + kPrefetchDistance < count ? index + kPrefetchDistance : index].node_index * width;
    for (int64_t first = 0; first < width; first += kFloatsPerLine) __builtin_prefetch(prefetch_address + first);
    for (int64_t target = 0; target < (width & -kRowAlignment); ++target) destination[target] += source[target];
  }
}

void add_rows(const float* table, int64_t width, const Cursor* cursors, int64_t count, double* sums) {
  (width == kRowAlignment ? add_table_rows<true> : add_table_rows<false>)(table, width, cursors, count, sums);
}

}  // namespace

const Ukernels TREES_UKERNELS = {
    kWidth, apply_blends, compute_parity, accumulate_values<double>, accumulate_values<float>, add_rows};

}  // namespace trees
