// Register tiles of uint8 by int8 dot products. Only sources in this directory include this header.
#pragma once

#include "ukernels/bytes.h"

namespace opweld::simd {
namespace {

using Words = uint16_t __attribute__((vector_size(sizeof(Vec))));
using SignedWords = int16_t __attribute__((vector_size(sizeof(Vec))));

OPWELD_INLINE IntVec broadcast_k_group(const uint8_t* source) {
  int32_t k_group;
  __builtin_memcpy(&k_group, source, sizeof k_group);
  return IntVec{} + k_group;
}

OPWELD_INLINE IntVec extract_signed_byte(IntVec k_groups, int byte) {
  return (IntVec)((Bits)k_groups << (24 - 8 * byte)) >> 24;
}

// The compiler does not move this load, so the constant takes a register only where one is free.
OPWELD_INLINE IntVec load_s16_ones() {
  static const IntVec kOnes = IntVec{} + 0x10001;
  return *static_cast<const volatile IntVec*>(&kOnes);
}

#ifdef __AVX2__
// Without VNNI, widening to 32 bits takes a second multiplication. So kSteps k-groups are first added in 16-bit lanes,
// to `initial` if kHasInitial. These additions wrap around, so only each lane's final sum and each pair of products
// must fit in int16. get_address(row, step) locates a k-group of activations, and `weights` holds kSteps rows of
// kVectors vectors. `sums` receives the widened sums.
template <int kRows, int kVectors, int kSteps, bool kHasInitial, class GetAddress>
OPWELD_INLINE void multiply_in_16_bits(IntVec (&sums)[kRows * kVectors], const int32_t* initial, const int32_t* weights,
                                       GetAddress get_address) {
  OPWELD_UNROLL
  for (int step = 0; step < kSteps; ++step) {
    IntVec b[kVectors];
    OPWELD_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) b[vector] = load(weights + (step * kVectors + vector) * kLanes);
    OPWELD_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const IntVec a = broadcast_k_group(get_address(row, step));
      IntVec products[kVectors];
      OPWELD_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        IntVec product;  // the operands are copies, or GCC keeps the arrays in memory
        asm volatile("vpmaddubsw %2, %1, %0" : "=v"(product) : "v"(a), "v"(b[vector]));
        products[vector] = product;
      }
      OPWELD_UNROLL
      for (int vector = 0; vector < kVectors; ++vector) {
        IntVec sum = step ? sums[row * kVectors + vector] : products[vector];
        if (step == 0 && kHasInitial)
          asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "m"(reinterpret_cast<const IntVec*>(initial)[vector]));
        else if (step > 0)
          asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(products[vector]));
        sums[row * kVectors + vector] = sum;
      }
    }
  }
  const IntVec ones = load_s16_ones();
  OPWELD_UNROLL
  for (int index = 0; index < kRows * kVectors; ++index) {
    IntVec sum = sums[index];
    asm volatile("vpmaddwd %1, %0, %0" : "+v"(sum) : "v"(ones));
    sums[index] = sum;
  }
}
#endif

// Adds each lane's two products of int16.
OPWELD_INLINE void accumulate_s16_dot(IntVec& sum, IntVec a, IntVec b) {
#ifdef __AVX2__
  IntVec products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#elif defined(OPWELD_X86)
  sum += (IntVec)_mm_madd_epi16((__m128i)a, (__m128i)b);
#elif defined(__aarch64__)
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  sum += (IntVec)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
#else
  sum += (((a & 0xffff) ^ 0x8000) - 0x8000) * (((b & 0xffff) ^ 0x8000) - 0x8000) + (a >> 16) * (b >> 16);
#endif
}

// Adds each lane's four products of uint8 and int8: VNNI's vpdpbusd, or its emulation on any CPU.
// In assembly, since the variants are compiled without the extensions that only some of their CPUs have.
template <bool kVnni>
OPWELD_INLINE void accumulate_u8s8_dot(IntVec& sum, IntVec a, IntVec b) {
  if constexpr (!kVnni) {
    accumulate_s16_dot(sum, (IntVec)((Words)a & 0xff), (IntVec)((SignedWords)((Words)b << 8) >> 8));
    accumulate_s16_dot(sum, (IntVec)((Words)a >> 8), (IntVec)((SignedWords)b >> 8));
  }
#if defined(__AVX512F__)
  if constexpr (kVnni) asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__AVX2__)
  if constexpr (kVnni) asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#endif
}

}  // namespace
}  // namespace opweld::simd
