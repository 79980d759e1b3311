#include "ukernels/transpose.h"

#include "ukernels/vec.h"

namespace opweld::simd {
namespace {

// Interleaving the two halves of the rows, log2(lanes) times, transposes a square. AVX2 interleaves quickly only within
// each half of a vector, so it transposes four quarters, and then swaps two of them.
OPWELD_INLINE void transpose_square(Vec (&rows)[kLanes]) {
  constexpr int kSide = kIsa == Isa::avx2 ? 4 : kLanes;
  const IntVec lanes = make_lane_indices(), low = (lanes & -kSide) + (lanes % kSide >> 1) + (lanes & 1) * kLanes;
  OPWELD_UNROLL
  for (int round = 1; round < kSide; round *= 2) {
    Vec interleaved[kLanes];
    OPWELD_UNROLL
    for (int row = 0; row < kLanes; ++row) {
      const int first = (row & -kSide) + row % kSide / 2;
      interleaved[row] = shuffle(rows[first], rows[first + kSide / 2], low + row % 2 * kSide / 2);
    }
    OPWELD_UNROLL
    for (int row = 0; row < kLanes; ++row) rows[row] = interleaved[row];
  }
  const IntVec low_halves = lanes + (lanes & kSide);
  OPWELD_UNROLL
  for (int row = 0; row < kLanes - kSide; ++row) {
    const Vec upper = rows[row], lower = rows[row + kSide];
    rows[row] = shuffle(upper, lower, low_halves);
    rows[row + kSide] = shuffle(upper, lower, low_halves + kSide);
  }
}

template <bool kZeroPad>
[[gnu::flatten]] void transpose_tile(float* target, int64_t target_stride, const float* source, int64_t source_stride,
                                     int64_t rows, int64_t columns) {
  for_vectors(rows, [&](int64_t row, int height) {
    for_vectors(columns, [&](int64_t column, int width) {
      Vec square[kLanes];
      OPWELD_UNROLL
      for (int line = 0; line < kLanes; ++line)
        square[line] = line < width ? load(source + (column + line) * source_stride + row, height) : Vec{};
      transpose_square(square);
      OPWELD_UNROLL
      for (int line = 0; line < kLanes; ++line)
        if (line < height)
          store(target + (row + line) * target_stride + column, square[line], kZeroPad ? kLanes : width);
    });
  });
}

}  // namespace

template <Isa>
void copy_rows(float* target, int64_t target_stride, const float* source, int64_t source_stride, int64_t rows,
               int64_t columns) {
  for (; rows > 0; --rows, target += target_stride, source += source_stride)
    for_vectors_unrolled(
        columns, [=](int64_t offset, int lanes) { store(target + offset, load(source + offset, lanes), lanes); });
}

template <Isa>
void transpose(float* target, int64_t target_stride, const float* source, int64_t source_stride, int64_t rows,
               int64_t columns) {
  // Rows whose stride is a multiple of the page size alias in L1, so they go through a buffer.
  constexpr int64_t kPageFloats = 1024, kMaxBufferColumns = 512;
  if (target_stride % kPageFloats || columns < 4 * kLanes || columns > kMaxBufferColumns)
    return transpose_tile<false>(target, target_stride, source, source_stride, rows, columns);
  alignas(64) float buffer[kLanes * (kMaxBufferColumns + kLanes)];
  for_vectors(rows, [&](int64_t row, int height) {
    transpose_tile<true>(buffer, kMaxBufferColumns + kLanes, source + row, source_stride, height, columns);
    copy_rows<kIsa>(target + row * target_stride, target_stride, buffer, kMaxBufferColumns + kLanes, height, columns);
  });
}

template <Isa>
void pack_transposed(float* target, int64_t target_stride, const float* source, int64_t source_stride, int64_t rows,
                     int64_t columns) {
  transpose_tile<true>(target, target_stride, source, source_stride, rows, columns);
}

OPWELD_INSTANTIATE(copy_rows);
OPWELD_INSTANTIATE(transpose);
OPWELD_INSTANTIATE(pack_transposed);

}  // namespace opweld::simd
