#include "ukernels/kv_cache.h"

#include "ukernels/bytes.h"

namespace opweld::simd {
namespace {

OPWELD_INLINE IntVec load_int8(const uint8_t* source, int lanes) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  if (lanes == kLanes) return (IntVec)_mm256_cvtepi8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(source)));
#endif
  return (load_bytes(source, lanes) ^ 128) - 128;
}

}  // namespace

template <Isa>
[[gnu::flatten]] void dequantize_cache_rows(float* target, const uint8_t* source, int64_t row_count, int64_t size,
                                            const float* scales, bool is_int4) {
  if (!is_int4)
    return for_vectors(size, [&](int64_t column, int lanes) OPWELD_INLINED {
      const Vec factors = load(scales + column, lanes);
#pragma GCC unroll 4
      for (int64_t offset = column; offset < row_count * size; offset += size)
        store(target + offset, to_floats(load_int8(source + offset, lanes)) * factors, lanes);
    });
  for (int64_t row = 0; row < row_count; ++row, target += size, source += size / 2) {
    const auto store_scaled = [&](int64_t column, IntVec integers, int lanes) {
      store(target + column, to_floats(integers) * load(scales + column, lanes), lanes);
    };
    for_vectors(size / 2, [&](int64_t offset, int byte_count) {
      const Vec bytes = (Vec)load_bytes(source + offset, byte_count);
      const auto unpack_half = [&](int first_lane) {
        const IntVec pairs = (IntVec)shuffle(bytes, bytes, (make_lane_indices() + first_lane) >> 1);
        const IntVec nibbles = (make_lane_indices() & 1) ? pairs >> 4 : pairs & 15;
        store_scaled(2 * offset + first_lane, nibbles - 8, min(2 * byte_count - first_lane, kLanes));
      };
      unpack_half(0);
      if (2 * byte_count > kLanes) unpack_half(kLanes);
    });
  }
}

OPWELD_INSTANTIATE(dequantize_cache_rows);

}  // namespace opweld::simd
