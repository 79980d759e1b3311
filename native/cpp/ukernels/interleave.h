#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

constexpr int kMaxInterleaveStride = 4;

// target[i * target_stride] = source[i * source_stride], for elements of 1 or 4 bytes. One stride is 1, and the other
// is 2 to kMaxInterleaveStride, as between planar and interleaved channels.
template <Isa>
void copy_interleaved(char* target, int target_stride, const char* source, int source_stride, int64_t count, int bytes);

}  // namespace opweld::simd
