#include "ukernels/interleave.h"

#include "ukernels/vec.h"

namespace opweld::simd {
namespace {

// With constant strides, the compiler vectorizes the loop with shuffles.
template <int kBytes, int kTargetStride, int kSourceStride>
void copy_strided(char* __restrict target, const char* __restrict source, int64_t count) {
  for (int64_t index = 0; index < count; ++index)
    __builtin_memcpy(target + index * kTargetStride * kBytes, source + index * kSourceStride * kBytes, kBytes);
}

template <int kBytes, int kStride = kMaxInterleaveStride>
void copy_elements(char* target, int target_stride, const char* source, int source_stride, int64_t count) {
  if (source_stride == kStride) return copy_strided<kBytes, 1, kStride>(target, source, count);
  if (target_stride == kStride) return copy_strided<kBytes, kStride, 1>(target, source, count);
  if constexpr (kStride > 2) copy_elements<kBytes, kStride - 1>(target, target_stride, source, source_stride, count);
}

}  // namespace

template <Isa>
void copy_interleaved(char* target, int target_stride, const char* source, int source_stride, int64_t count,
                      int bytes) {
  (bytes == 1 ? copy_elements<1> : copy_elements<4>)(target, target_stride, source, source_stride, count);
}

OPWELD_INSTANTIATE(copy_interleaved);

}  // namespace opweld::simd
