#include "ukernels/quantize.h"

#include "ukernels/bytes.h"

namespace opweld::simd {
namespace {

// Loads `count` unsigned elements into the first lanes.
OPWELD_INLINE IntVec load_integers(const uint8_t* source, int count) { return load_bytes(source, count); }
OPWELD_INLINE IntVec load_integers(const uint16_t* source, int count) {
#if defined(__AVX512F__)
  return (IntVec)_mm512_cvtepu16_epi32(_mm256_maskz_loadu_epi16((1u << count) - 1, source));
#else
#if defined(__AVX2__)
  if (count == kLanes) return (IntVec)_mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source)));
#endif
  IntVec result{};
  for (int lane = 0; lane < count; ++lane) result[lane] = source[lane];
  return result;
#endif
}

// Stores the low bits of the first `count` lanes.
OPWELD_INLINE void store_integers(uint8_t* target, IntVec value, int count) { store_bytes(target, value, count); }
OPWELD_INLINE void store_integers(uint16_t* target, IntVec value, int count) {
  using Words = uint16_t __attribute__((vector_size(kLanes * 2)));
  const Words words = __builtin_convertvector(value, Words);
  __builtin_memcpy(target, &words, count * sizeof *target);
}

// Calls convert(offset, lanes, scales, zeros) for each vector.
template <class Convert>
OPWELD_INLINE void for_parameter_vectors(int64_t count, const Quantization& quantization, Convert convert) {
  const float *const scales = quantization.scales, *const zeros = quantization.zeros;
  if (quantization.is_per_element)
    return for_vectors(count, [=](int64_t offset, int lanes) OPWELD_INLINED {
      convert(offset, lanes, load(scales + offset, lanes), load(zeros + offset, lanes));
    });
  for_vectors(count, [convert, scale = splat(*scales), zero = splat(*zeros)](int64_t offset, int lanes)
                         OPWELD_INLINED { convert(offset, lanes, scale, zero); });
}

template <class T>
void quantize_to(T* target, const float* source, int64_t count, const Quantization& quantization) {
  constexpr float kLevels = 1 << 8 * sizeof(T);
  const float low = quantization.is_signed ? -kLevels / 2 : 0, high = low + kLevels - 1;
  for_parameter_vectors(count, quantization, [=](int64_t offset, int lanes, Vec scales, Vec zeros) OPWELD_INLINED {
    const Vec x = load(source + offset, lanes) / scales;
    const IntVec integers = clamp_and_round(x, low - zeros, high - zeros) + round_to_int(zeros);
    store_integers(target + offset, sizeof(T) == 1 ? integers : integers & (x == x), lanes);
  });
}

template <class T>
void dequantize_from(float* target, const T* source, int64_t count, const Quantization& quantization) {
  const int32_t sign_bit = quantization.is_signed << (8 * sizeof(T) - 1);
  for_parameter_vectors(count, quantization, [=](int64_t offset, int lanes, Vec scales, Vec zeros) OPWELD_INLINED {
    const Vec levels = to_floats(load_integers(source + offset, lanes) ^ sign_bit) - (zeros + float(sign_bit));
    store(target + offset, levels * scales, lanes);
  });
}

}  // namespace

template <Isa>
void update_range(Range& range, const float* source, int64_t count) {
  constexpr int kChains = 4;
  Vec lows[kChains] = {}, highs[kChains] = {}, squares[kChains] = {};  // a sum of squares is NaN only if an input is
  const auto accumulate = [&](int chain, Vec x) {
    lows[chain] = min_vec(lows[chain], x);
    highs[chain] = max_vec(highs[chain], x);
    squares[chain] += x * x;
  };
  int64_t start = 0;
  for (; start + kChains * kLanes <= count; start += kChains * kLanes) {
    OPWELD_UNROLL
    for (int chain = 0; chain < kChains; ++chain) accumulate(chain, load(source + start + chain * kLanes));
  }
  for_vectors(count - start, [&](int64_t offset, int lanes) { accumulate(0, load(source + start + offset, lanes)); });
  range.low = min(range.low, -reduce_max_lanes(-min_vec(min_vec(lows[0], lows[1]), min_vec(lows[2], lows[3]))));
  range.high = max(range.high, reduce_max_lanes(max_vec(max_vec(highs[0], highs[1]), max_vec(highs[2], highs[3]))));
  range.has_nan |= __builtin_isnan(reduce_add_lanes(squares[0] + squares[1] + squares[2] + squares[3]));
}

template <Isa>
void quantize_row(void* target, const float* source, int64_t count, const Quantization& quantization) {
  if (quantization.element_size == 1) return quantize_to(static_cast<uint8_t*>(target), source, count, quantization);
  quantize_to(static_cast<uint16_t*>(target), source, count, quantization);
}

template <Isa>
void dequantize_row(float* target, const void* source, int64_t count, const Quantization& quantization) {
  if (quantization.element_size == 1)
    return dequantize_from(target, static_cast<const uint8_t*>(source), count, quantization);
  dequantize_from(target, static_cast<const uint16_t*>(source), count, quantization);
}

OPWELD_INSTANTIATE(update_range);
OPWELD_INSTANTIATE(quantize_row);
OPWELD_INSTANTIATE(dequantize_row);

}  // namespace opweld::simd
