// Float32 reductions along the rows or the columns of a matrix, and the softmax of its columns.
#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

// Each propagates NaN.
enum class Fold { sum, magnitudes, squares, max, min, product };

// Reduces each of `rows` contiguous rows to a scalar.
template <Isa>
void reduce_each_row(Fold fold, float* target, const float* source, int64_t rows, int64_t length);

// Multiplies each of `rows` contiguous rows by its scale. The same loop sums the squares of the next `rows` rows,
// exactly as reduce_each_row does, so that their reads from memory overlap these writes. `target` may be `source`, and
// `next_sums` may be `scales`.
template <Isa>
void scale_rows_and_reduce_next(float* target, float* next_sums, const float* source, const float* scales, int64_t rows,
                                int64_t length);

constexpr int64_t kMaxReducedColumns = 512;

// Reduces `length` rows that are `stride` apart to one row.
template <Isa>
void reduce_each_column(Fold fold, float* target, const float* source, int64_t length, int64_t stride, int64_t columns);

// Returns the first index of `value` in a row, or -1.
template <Isa>
int64_t find_in_row(const float* source, int64_t length, float value);

// The target has the source's layout, and may be the source.
template <Isa>
void compute_column_softmax(float* target, const float* source, int64_t length, int64_t stride, int64_t columns,
                            bool is_log);

}  // namespace opweld::simd
