// For a row-major matrix of 8-bit integers that changes on each run, so that packing it must be cheap or avoided.
#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

struct ByteMatrix {
  const uint8_t* data;
  int64_t stride, rows, columns;
  bool is_signed;
};

constexpr int kMaxUnpackedRows = 4;

// c[rows, b.columns] += a * b, for at most kMaxUnpackedRows rows. The rows of `a` are padded with zeros to multiples of
// 4 elements, and those of c to whole vectors.
template <Isa>
void multiply_unpacked_bytes(int32_t* c, int64_t c_stride, const int16_t* a, int64_t a_stride, int rows,
                             const ByteMatrix& b);

// Packs `b` into consecutive panels of Dot::s16. All but the last have nr columns.
template <Isa>
void pack_bytes_as_s16(int32_t* target, const ByteMatrix& b);

}  // namespace opweld::simd
