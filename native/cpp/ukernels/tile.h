// Shared by the GEMM micro-kernels: the choice of register tiles, and their epilogue.
#pragma once

#include "ukernels/gemm.h"
#include "ukernels/vec.h"

namespace opweld::simd {
namespace {

constexpr int64_t kCacheLine = 64;

// `sums` holds rows of kVectors vectors that start at `column`. The last vector of a row has `last_lanes` lanes.
template <int kVectors = 1, int kCount>
OPWELD_INLINE void apply_activation(Vec (&sums)[kCount], const Epilogue& epilogue, int64_t column = 0,
                                    int last_lanes = kLanes) {
  if (epilogue.activation == Epilogue::Activation::none) return;
  if (epilogue.activation == Epilogue::Activation::prelu) {
    OPWELD_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) {
      const Vec slopes = load(epilogue.slopes + column + vector * kLanes, vector == kVectors - 1 ? last_lanes : kLanes);
      OPWELD_UNROLL
      for (int index = vector; index < kCount; index += kVectors)
        sums[index] = sums[index] < 0.0f ? sums[index] * slopes : sums[index];
    }
    return;
  }
  const Vec low = splat(epilogue.low), high = splat(epilogue.high);
  if (epilogue.activation == Epilogue::Activation::clamp) {
    OPWELD_UNROLL
    for (int index = 0; index < kCount; ++index) sums[index] = min_vec(max_vec(sums[index], low), high);
    return;
  }
  const Vec slope = splat(epilogue.slope), offset = splat(epilogue.offset), shift = splat(epilogue.shift);
  OPWELD_UNROLL
  for (int index = 0; index < kCount; ++index)
    sums[index] = sums[index] * min_vec(max_vec(sums[index] * slope + offset, low), high) + shift;
}

template <class T>
OPWELD_INLINE const T* get_row(const GemmArgs& gemm, int64_t row) {
  return static_cast<const T*>(gemm.a) + (gemm.row_offsets ? gemm.row_offsets[row] : row * gemm.a_stride);
}

// For a block whose k_offsets are consecutive.
OPWELD_INLINE const float* get_block_row(const GemmArgs& gemm, int64_t row) {
  return get_row<float>(gemm, row) + (gemm.k_offsets ? gemm.k_offsets[0] : 0);
}

// Calls visit(index, address, lanes) for each vector of a tile in memory. Loops over accumulators are unrolled, so that
// the accumulators stay in registers.
template <int kRows, int kVectors, class Float, class Visit>
OPWELD_INLINE void for_each_tile_vector(Float* data, int64_t stride, int columns, Visit visit) {
  OPWELD_UNROLL
  for (int row = 0; row < kRows; ++row, data += stride) {
    asm("" : "+r"(data));  // or the compiler keeps all the addresses, on the stack
    OPWELD_UNROLL
    for (int vector = 0; vector < kVectors; ++vector)
      visit(row * kVectors + vector, data + vector * kLanes,
            vector == kVectors - 1 ? columns - vector * kLanes : kLanes);
  }
}

// Prefetches what store_tile reads.
template <int kRows, int kVectors>
OPWELD_INLINE void prefetch_tile(const GemmArgs& gemm, int64_t first_row) {
  const float* const addend = gemm.epilogue.addend;
  const int64_t stride = addend ? gemm.epilogue.addend_stride : gemm.c_stride;
  for_each_tile_vector<kRows, kVectors>((addend ? addend : gemm.c) + first_row * stride, stride, 0,
                                        [](int, const float* address, int)
                                            OPWELD_INLINED { __builtin_prefetch(address); });
}

// Adds the bias or the contents of c, applies the epilogue, and stores the rows from first_row on.
template <int kRows, int kVectors>
OPWELD_INLINE void store_tile(Vec (&sums)[kRows * kVectors], const GemmArgs& gemm, int64_t first_row) {
  const Epilogue& epilogue = gemm.epilogue;
  float* const c = gemm.c + first_row * gemm.c_stride;
  const auto add = [&](int index, const float* address, int lanes)
                       OPWELD_INLINED { sums[index] += load(address, lanes); };
  if (gemm.accumulate) {
    for_each_tile_vector<kRows, kVectors>(c, gemm.c_stride, gemm.columns, add);
  } else if (gemm.bias) {
    OPWELD_UNROLL
    for (int index = 0; index < kRows * kVectors; ++index) sums[index] += load(gemm.bias + index % kVectors * kLanes);
  }
  if (epilogue.addend)
    for_each_tile_vector<kRows, kVectors>(epilogue.addend + first_row * epilogue.addend_stride, epilogue.addend_stride,
                                          gemm.columns, add);
  apply_activation<kVectors>(sums, epilogue, 0, gemm.columns - (kVectors - 1) * kLanes);
  for_each_tile_vector<kRows, kVectors>(c, gemm.c_stride, gemm.columns,
                                        [&](int index, float* address, int lanes)
                                            OPWELD_INLINED { store(address, sums[index], lanes); });
}

// Advances by `stride` in each iteration of a tile's inner loop, which spreads the prefetches evenly.
struct Prefetch {
  const char* next;
  int64_t stride;
};

// An AVX2 tile has few FMAs per loop instruction, and a core with two SMT threads is bound by issue width. So it runs
// this many iterations per prefetch and loop test.
constexpr int kUnroll = 4;

OPWELD_INLINE void prefetch_unrolled(const char*& next, int64_t bytes) {
  __builtin_prefetch(next, 0, 2);
  if (__builtin_expect(bytes > kCacheLine, 0)) {
    OPWELD_UNROLL
    for (int line = 1; line < kUnroll; ++line) __builtin_prefetch(next + line * kCacheLine, 0, 2);
  }
  next += bytes;
}

// With 16 registers, GCC would move the sums between them in an unrolled loop, and spill one.
OPWELD_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

template <class Tiles, int kVectors = Tiles::kMaxVectors, int kRows = Tiles::get_max_mr(kVectors)>
OPWELD_INLINE auto select_tile_function(int vectors, int rows) {
  if constexpr (kVectors > 1 && kRows == Tiles::get_max_mr(kVectors))
    if (vectors < kVectors) return select_tile_function<Tiles, kVectors - 1>(vectors, rows);
  if constexpr (kRows > 1)
    if (rows < kRows) return select_tile_function<Tiles, kVectors, kRows - 1>(vectors, rows);
  return &Tiles::template run_tiles<kRows, kVectors>;
}

// Covers the rows with calls of Tiles::run_tiles<rows, vectors>(gemm, first_row, tile_count, prefetch). A tile has at
// most Tiles::kMaxVectors vectors and Tiles::get_max_mr(vectors) rows, and its inner loop has `iterations`.
template <class Tiles, class Args>
OPWELD_INLINE void for_each_tile(const Args& gemm, int64_t iterations, int min_tiles = 1) {
  if (gemm.rows == 0) return;
  const int vectors = (gemm.columns + kLanes - 1) / kLanes, max_mr = Tiles::get_max_mr(vectors);
  // Rows are split evenly, 13 as 5 + 4 + 4, since a tile of one row is bound by FMA latency.
  const int64_t tiles = max<int64_t>((gemm.rows + max_mr - 1) / max_mr, min_tiles);
  const int64_t mr = gemm.rows / tiles, larger_tiles = gemm.rows % tiles,
                total_iterations = max<int64_t>(tiles * iterations, 1);
  Prefetch prefetch{static_cast<const char*>(gemm.prefetch_address ? gemm.prefetch_address : gemm.b),
                    (gemm.prefetch_bytes + total_iterations - 1) / total_iterations};
  if (larger_tiles) select_tile_function<Tiles>(vectors, mr + 1)(gemm, 0, larger_tiles, prefetch);
  select_tile_function<Tiles>(vectors, mr)(gemm, larger_tiles * (mr + 1), tiles - larger_tiles, prefetch);
}

// Loads one vector of a row of weights. With kBf16, the row is from convert_panel_to_bf16.
template <bool kBf16>
OPWELD_INLINE Vec load_weights(const float* row, int vector) {
  if (!kBf16) return load(row + vector * kLanes);
  const IntVec packed = (IntVec)load(row + vector / 2 * kLanes);
  return (Vec)(vector % 2 ? packed & ~0xffff : packed << 16);
}

}  // namespace
}  // namespace opweld::simd
