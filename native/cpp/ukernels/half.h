// Converts between float32 and float16, or bfloat16 if `is_bfloat16`. Ties round to even.
#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

template <Isa>
void convert_half_to_float(float* target, const uint16_t* source, int64_t count, bool is_bfloat16);

template <Isa>
void convert_float_to_half(uint16_t* target, const float* source, int64_t count, bool is_bfloat16);

}  // namespace opweld::simd
