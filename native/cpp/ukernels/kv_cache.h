// Dequantizes the rows of a KV cache.
#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

// target[row][column] = source[row][column] * scales[column], for dense rows of `size` elements. The elements are
// int8, or with `is_int4` pairs of (int4 + 8) with the first in the low nibble.
template <Isa>
void dequantize_cache_rows(float* target, const uint8_t* source, int64_t row_count, int64_t size, const float* scales,
                           bool is_int4);

}  // namespace opweld::simd
