#include "ukernels/half.h"

#include "ukernels/bytes.h"

namespace opweld::simd {
namespace {

using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

constexpr uint32_t kExponentBiasDifference = (127 - 15) << 23;  // between the two formats' exponents

OPWELD_INLINE Vec from_float16(Halves halves) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)halves);
#elif defined(__F16C__)
  return _mm256_cvtph_ps((__m128i)halves);
#else
  const Bits half = __builtin_convertvector(halves, Bits);
  const Bits absolute_value = half & 0x7fff;
  const Vec subnormal = __builtin_convertvector((IntVec)absolute_value, Vec) * 0x1p-24f;
  const Bits normal = (absolute_value << 13) + (absolute_value >= 0x7c00 ? Bits{} + 2 * kExponentBiasDifference
                                                                         : Bits{} + kExponentBiasDifference);
  return (Vec)((absolute_value < 0x400 ? (Bits)subnormal : normal) | (half & 0x8000) << 16);
#endif
}

OPWELD_INLINE Halves to_float16(Vec x) {
#if defined(__AVX512F__)
  return (Halves)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__F16C__)
  return (Halves)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT);
#else
  const Vec absolute_value = abs(x);
  const Bits bits = (Bits)absolute_value, normal = (bits - kExponentBiasDifference + 0xfff + (bits >> 13 & 1)) >> 13;
  const Bits subnormal = (Bits)(absolute_value + 0.5f) - (Bits)splat(0.5f);  // the sum's last bit is worth 2^-24
  const Bits finite = absolute_value < 0x1p-14f ? subnormal : normal;
  const Bits magnitude = absolute_value < 65520.0f          ? finite
                         : absolute_value == absolute_value ? Bits{} + 0x7c00
                                                            : Bits{} + 0x7e00;
  return __builtin_convertvector(magnitude | ((Bits)x >> 16 & 0x8000), Halves);
#endif
}

}  // namespace

template <Isa>
[[gnu::flatten]] void convert_half_to_float(float* target, const uint16_t* source, int64_t count, bool is_bfloat16) {
  for_vectors(count, [=](int64_t offset, int lanes) {
    Halves halves{};
    __builtin_memcpy(&halves, source + offset, lanes * sizeof(uint16_t));
    const Bits bits = __builtin_convertvector(halves, Bits);
    store(target + offset, is_bfloat16 ? (Vec)(bits << 16) : from_float16(halves), lanes);
  });
}

template <Isa>
[[gnu::flatten]] void convert_float_to_half(uint16_t* target, const float* source, int64_t count, bool is_bfloat16) {
  for_vectors_unrolled(count, [=](int64_t offset, int lanes) {
    const Vec x = load(source + offset, lanes);
    const Halves halves = is_bfloat16 ? __builtin_convertvector(to_bfloat16(x), Halves) : to_float16(x);
    __builtin_memcpy(target + offset, &halves, lanes * sizeof(uint16_t));
  });
}

OPWELD_INSTANTIATE(convert_half_to_float);
OPWELD_INSTANTIATE(convert_float_to_half);

}  // namespace opweld::simd
