#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

// target[row][column] = source[row][column], for any four-byte elements.
template <Isa>
void copy_rows(float* target, int64_t target_stride, const float* source, int64_t source_stride, int64_t rows,
               int64_t columns);

// target[row][column] = source[column][row], for any four-byte elements.
template <Isa>
void transpose(float* target, int64_t target_stride, const float* source, int64_t source_stride, int64_t rows,
               int64_t columns);

// The same, with the target's rows filled up with zeros to whole vectors.
template <Isa>
void pack_transposed(float* target, int64_t target_stride, const float* source, int64_t source_stride, int64_t rows,
                     int64_t columns);

}  // namespace opweld::simd
