#include "ukernels/integer_gemv.h"

#include "ukernels/byte_dots.h"
#include "ukernels/gemm.h"

namespace opweld::simd {
namespace {

// Lane i holds first[i] and second[i] as int16. Lanes from `count` on are zero.
template <bool kSigned>
OPWELD_INLINE IntVec load_interleaved(const uint8_t* first, const uint8_t* second, int count) {
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << count) - 1;
  const __m128i x = _mm_maskz_loadu_epi8(mask, first), y = _mm_maskz_loadu_epi8(mask, second);
  const __m256i pairs = _mm256_set_m128i(_mm_unpackhi_epi8(x, y), _mm_unpacklo_epi8(x, y));
  return (IntVec)(kSigned ? _mm512_cvtepi8_epi16(pairs) : _mm512_cvtepu8_epi16(pairs));
#else
#if defined(__AVX2__)
  if (count == kLanes) {
    const __m128i pairs = _mm_unpacklo_epi8(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(first)),
                                            _mm_loadl_epi64(reinterpret_cast<const __m128i*>(second)));
    return (IntVec)(kSigned ? _mm256_cvtepi8_epi16(pairs) : _mm256_cvtepu8_epi16(pairs));
  }
#endif
  const Words pairs = (Words)(load_bytes(first, count) | load_bytes(second, count) << 16);
  return kSigned ? (IntVec)((SignedWords)(pairs << 8) >> 8) : (IntVec)pairs;
#endif
}

// A row beyond the last is multiplied by zero, so any row can replace it.
OPWELD_INLINE const uint8_t* get_clamped_row(const ByteMatrix& b, int64_t row) {
  return b.data + min(row, b.rows - 1) * b.stride;
}

template <bool kSigned, int kRows = kMaxUnpackedRows>
void multiply_rows(int32_t* c, int64_t c_stride, const int16_t* a, int64_t a_stride, int rows, const ByteMatrix& b) {
  if constexpr (kRows > 1)
    if (rows < kRows) return multiply_rows<kSigned, kRows - 1>(c, c_stride, a, a_stride, rows, b);
  for (int64_t k = 0; k < b.rows; k += 4) {
    const uint8_t* const b_rows[] = {get_clamped_row(b, k), get_clamped_row(b, k + 1), get_clamped_row(b, k + 2),
                                     get_clamped_row(b, k + 3)};
    IntVec k_groups[2 * kRows];
    OPWELD_UNROLL
    for (int index = 0; index < 2 * kRows; ++index)
      k_groups[index] =
          broadcast_k_group(reinterpret_cast<const uint8_t*>(a + index / 2 * a_stride + k + index % 2 * 2));
    for_vectors(b.columns, [&](int64_t column, int lanes) OPWELD_INLINED {
      const IntVec first = load_interleaved<kSigned>(b_rows[0] + column, b_rows[1] + column, lanes);
      const IntVec second = load_interleaved<kSigned>(b_rows[2] + column, b_rows[3] + column, lanes);
      OPWELD_UNROLL
      for (int row = 0; row < kRows; ++row) {
        IntVec sum = load(c + row * c_stride + column);
        accumulate_s16_dot(sum, k_groups[2 * row], first);
        accumulate_s16_dot(sum, k_groups[2 * row + 1], second);
        store(c + row * c_stride + column, sum);
      }
    });
  }
}

template <bool kSigned>
void pack_panels(int32_t* target, const ByteMatrix b) {
  constexpr int64_t kNr = get_nr(kIsa);
  const int64_t k_groups = (b.rows + 1) / 2, whole_columns = b.columns / kNr * kNr, tail = b.columns - whole_columns;
  const int64_t tail_width = (tail + kLanes - 1) / kLanes * kLanes;
  for (int64_t k_group = 0; k_group < k_groups; ++k_group) {
    const uint8_t *const first = get_clamped_row(b, 2 * k_group), *const second = get_clamped_row(b, 2 * k_group + 1);
    const auto pack_row = [=](int64_t column, int64_t count, int64_t width) OPWELD_INLINED {
      for_vectors(count, [=](int64_t offset, int lanes) OPWELD_INLINED {
        store(target + column * k_groups + k_group * width + offset,
              load_interleaved<kSigned>(first + column + offset, second + column + offset, lanes));
      });
    };
    for (int64_t column = 0; column < whole_columns; column += kNr) pack_row(column, kNr, kNr);
    pack_row(whole_columns, tail, tail_width);
  }
}

}  // namespace

template <Isa>
void multiply_unpacked_bytes(int32_t* c, int64_t c_stride, const int16_t* a, int64_t a_stride, int rows,
                             const ByteMatrix& b) {
  (b.is_signed ? multiply_rows<true> : multiply_rows<false>)(c, c_stride, a, a_stride, rows, b);
}

template <Isa>
void pack_bytes_as_s16(int32_t* target, const ByteMatrix& b) {
  (b.is_signed ? pack_panels<true> : pack_panels<false>)(target, b);
}

OPWELD_INSTANTIATE(multiply_unpacked_bytes);
OPWELD_INSTANTIATE(pack_bytes_as_s16);

}  // namespace opweld::simd
