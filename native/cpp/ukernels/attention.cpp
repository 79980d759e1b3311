#include "ukernels/attention.h"

#include "ukernels/lane_sums.h"

namespace opweld::simd {
namespace {

constexpr int kTileRows = 16;          // stay in L1 for all queries
constexpr int64_t kPrefetchRows = 32;  // the prefetch distance
constexpr int kLineFloats = 16;
constexpr int kMr = 3, kNrVectors = 4;

// Bypasses the cache, because the copy is not read until the next decoding step.
OPWELD_INLINE void store_non_temporal(float* target, Vec value) {
#if defined(__AVX512F__)
  _mm512_stream_ps(target, value);
#elif defined(__AVX2__)
  _mm256_stream_ps(target, value);
#else
  store(target, value);
#endif
}

OPWELD_INLINE void prefetch_row(const float* row, int64_t size, bool is_non_temporal) {
  for (int64_t offset = 0; offset < size; offset += kLineFloats)
    is_non_temporal ? __builtin_prefetch(row + offset, 0, 0) : __builtin_prefetch(row + offset, 0, 2);
}

// Calls body(first_row, row_count) for each tile, after copying it to stream.copy_target if that is set.
template <class Body>
OPWELD_INLINE void for_each_tile(const RowStream& stream, Body body) {
  const int64_t size = stream.size, stride = stream.stride;
  const bool is_line_aligned = size % kLineFloats == 0 && reinterpret_cast<uintptr_t>(stream.copy_target) % 64 == 0;
  for (int64_t first = 0; first < stream.count; first += kTileRows) {
    const int count = min<int64_t>(kTileRows, stream.count - first);
    for (int64_t row = first; !stream.is_cached && row < first + count; ++row) {
      const float* source = stream.rows + row * stride;
      prefetch_row(source + kPrefetchRows * stride, size, stream.is_non_temporal);
      if (stream.prefetch_address) prefetch_row(stream.prefetch_address + row * stride, size, stream.is_non_temporal);
      if (!stream.copy_target) continue;
      float* target = stream.copy_target + row * size;
      if (is_line_aligned)
        for (int64_t offset = 0; offset < size; offset += kLanes)
          store_non_temporal(target + offset, load(source + offset));
      else
        for_vectors(size,
                    [&](int64_t offset, int lanes) { store(target + offset, load(source + offset, lanes), lanes); });
    }
    body(first, count);
  }
}

template <int kRows, int kVectors>
OPWELD_INLINE void accumulate_tile(float* outputs, const float* weights, int64_t stride, const float* values,
                                   const RowStream& stream, int count, int lanes) {
  Vec sums[kRows][kVectors];
  OPWELD_UNROLL
  for (int offset = 0; offset < kRows * kVectors; ++offset) sums[offset / kVectors][offset % kVectors] = Vec{};
  for (int key = 0; key < count; ++key, values += stream.stride) {
    OPWELD_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const Vec value = load(values + vector * kLanes, lanes);
      OPWELD_UNROLL
      for (int row = 0; row < kRows; ++row) sums[row][vector] += weights[row * stride + key] * value;
    }
  }
  OPWELD_UNROLL
  for (int offset = 0; offset < kRows * kVectors; ++offset) {
    float* output = outputs + offset / kVectors * stream.size + offset % kVectors * kLanes;
    store(output, load(output, lanes) + sums[offset / kVectors][offset % kVectors], lanes);
  }
}

template <int kRows>
void accumulate_rows(float* outputs, const float* weights, int64_t stride, const float* values, const RowStream& stream,
                     int count) {
  int64_t offset = 0;
  for (; offset + kNrVectors * kLanes <= stream.size; offset += kNrVectors * kLanes)
    accumulate_tile<kRows, kNrVectors>(outputs + offset, weights, stride, values + offset, stream, count, kLanes);
  for (; offset < stream.size; offset += kLanes)
    accumulate_tile<kRows, 1>(outputs + offset, weights, stride, values + offset, stream, count,
                              min<int64_t>(kLanes, stream.size - offset));
}

// Scores kLanes / kQueries keys from `first` on. Keys after `last` repeat it.
template <int kQueries>
OPWELD_INLINE void compute_score_tile(float* scores, int64_t stride, const float* queries, const RowStream& keys,
                                      int64_t first, int64_t last) {
  constexpr int kKeys = kLanes / kQueries;
  const float* rows[kKeys];
  OPWELD_UNROLL
  for (int key = 0; key < kKeys; ++key) rows[key] = keys.rows + min(first + key, last) * keys.stride;
  Vec sums[kLanes] = {};
  for_vectors(keys.size, [&](int64_t offset, int lanes) OPWELD_INLINED {
    OPWELD_UNROLL
    for (int index = 0; index < kLanes; ++index)
      sums[index] +=
          load(queries + index / kKeys * keys.size + offset, lanes) * load(rows[index % kKeys] + offset, lanes);
  });
  const Vec totals = reduce_add_each(sums);
  OPWELD_UNROLL
  for (int query = 0; query < kQueries; ++query)
    __builtin_memcpy(scores + query * stride + first, reinterpret_cast<const float*>(&totals) + query * kKeys,
                     kKeys * sizeof(float));
}

}  // namespace

template <Isa>
[[gnu::flatten]] void compute_scores(float* scores, int64_t stride, const float* queries, int64_t query_count,
                                     const RowStream& keys) {
  for_each_tile(keys, [&](int64_t tile, int row_count) {
    const int64_t last = tile + row_count - 1;
    int64_t query = 0;
    for (; query + 2 <= query_count; query += 2)  // a pair shares the loads of the keys
      for (int64_t first = tile; first <= last; first += kLanes / 2)
        compute_score_tile<2>(scores + query * stride, stride, queries + query * keys.size, keys, first, last);
    for (int64_t first = tile; query < query_count && first <= last; first += kLanes)
      compute_score_tile<1>(scores + query * stride, stride, queries + query * keys.size, keys, first, last);
  });
}

template <Isa>
[[gnu::flatten]] void accumulate_values(float* outputs, const float* weights, int64_t stride, int64_t query_count,
                                        const RowStream& values) {
  for_each_tile(values, [&](int64_t first, int row_count) {
    const float* tile = values.rows + first * values.stride;
    for (int64_t query = 0; query < query_count; query += kMr) {
      const auto accumulate = query_count - query == 1   ? accumulate_rows<1>
                              : query_count - query == 2 ? accumulate_rows<2>
                                                         : accumulate_rows<kMr>;
      accumulate(outputs + query * values.size, weights + query * stride + first, stride, tile, values, row_count);
    }
  });
}

template <Isa>
[[gnu::flatten]] void scale_rows(float* target, int64_t target_stride, const float* source, int64_t source_stride,
                                 int64_t rows, int64_t columns, const float* factors) {
  for (int64_t row = 0; row < rows; ++row, target += target_stride, source += source_stride) {
    const float factor = factors ? factors[row] : 1.0f;
    for_vectors(columns, [&](int64_t offset, int lanes) {
      store(target + offset, load(source + offset, lanes) * factor, factors ? lanes : kLanes);
    });
  }
}

template <Isa>
[[gnu::flatten]] float find_max_magnitude(const float* source, int64_t stride, int64_t rows, int64_t columns) {
  IntVec max_bits{};  // compared as integers, NaN exceeds infinity
  for (int64_t row = 0; row < rows; ++row, source += stride)
    for_vectors(columns, [&](int64_t offset, int lanes) {
      const IntVec bits = (IntVec)abs(load(source + offset, lanes));
      max_bits = bits > max_bits ? bits : max_bits;
    });
  return reduce_lanes((Vec)max_bits, [](Vec a, Vec b) { return (IntVec)a > (IntVec)b ? a : b; });
}

OPWELD_INSTANTIATE(compute_scores);
OPWELD_INSTANTIATE(accumulate_values);
OPWELD_INSTANTIATE(scale_rows);
OPWELD_INSTANTIATE(find_max_magnitude);

}  // namespace opweld::simd
