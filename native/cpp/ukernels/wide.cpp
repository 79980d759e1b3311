#include "ukernels/wide.h"

#include "ukernels/doubles.h"

namespace opweld::simd {
namespace {

template <class Function>
OPWELD_INLINE Doubles map_lanes(Doubles x, Function function) {
  for (int lane = 0; lane < kDoubleLanes; ++lane) x[lane] = function(x[lane]);
  return x;
}
#define OPWELD_EACH(function) map_lanes(x, [](double item) { return __builtin_##function(item); })

OPWELD_INLINE Doubles tanh(Doubles x) {
  const Longs sign = (Longs)x & INT64_MIN;
  const Doubles magnitude = (Doubles)((Longs)x ^ sign);
  const Exponential<> parts(2 * (magnitude > 20.0 ? Doubles{} + 20 : magnitude));
  const Doubles scale = make_power_of_two(parts.power), expm1 = parts.excess * scale + (scale - 1);
  return (Doubles)((Longs)(expm1 / (expm1 + 2)) | sign);
}

OPWELD_INLINE Doubles sigmoid(Doubles x) {
  const Doubles odds = exp(x > 40.0 ? Doubles{} + 40 : x);
  return odds / (1 + odds);
}

OPWELD_INLINE Doubles softplus(Doubles input) {
  const Doubles x = exp(input > 0.0 ? -input : input);
  return (input > 0.0 ? input : Doubles{}) + OPWELD_EACH(log1p);
}

template <class Function>
void map_array(double* target, const double* source, int64_t count, Function function) {
  const auto map = [&](int64_t offset, int64_t lanes) __attribute__((always_inline)) {
    Doubles x{};
    __builtin_memcpy(&x, source + offset, lanes * sizeof(double));
    x = function(x);
    __builtin_memcpy(target + offset, &x, lanes * sizeof(double));
  };
  int64_t offset = 0;
  for (; offset + kDoubleLanes <= count; offset += kDoubleLanes) map(offset, kDoubleLanes);
  if (offset < count) map(offset, count - offset);
}

template <class T, int kRows, int kBytes>
void multiply_tile(const WidePanel& panel, int64_t first_row) {
  typedef T Vector __attribute__((vector_size(kLanes * 4)));
  constexpr int kVectors = kBytes / sizeof(Vector), kWidth = sizeof(Vector) / sizeof(T);
  const int64_t row_stride = panel.a_row_stride, column_stride = panel.a_column_stride, b_stride = panel.b_stride;
  const T *a = static_cast<const T*>(panel.a) + first_row * row_stride, *b = static_cast<const T*>(panel.b);
  Vector sums[kRows][kVectors] = {};
  _Pragma("GCC unroll 4") for (int64_t k = panel.depth; k > 0; --k, a += column_stride, b += b_stride) {
    Vector weights[kVectors];
    OPWELD_UNROLL
    for (int part = 0; part < kVectors; ++part) __builtin_memcpy(&weights[part], b + part * kWidth, sizeof(Vector));
    OPWELD_UNROLL
    for (int index = 0; index < kRows * kVectors; ++index)
      sums[index / kVectors][index % kVectors] += a[index / kVectors * row_stride] * weights[index % kVectors];
  }
  const int64_t columns = panel.columns;
  const bool accumulates = panel.accumulates;
  OPWELD_UNROLL
  for (int row = 0; row < kRows; ++row) {
    T* const output_row = static_cast<T*>(panel.c) + (first_row + row) * panel.c_stride;
    OPWELD_UNROLL
    for (int part = 0; part < kVectors; ++part) {
      T* const output = output_row + part * kWidth;
      if (const int64_t remaining = columns - part * kWidth; remaining >= kWidth) {
        Vector previous{};
        if (accumulates) __builtin_memcpy(&previous, output, sizeof previous);
        previous += sums[row][part];
        __builtin_memcpy(output, &previous, sizeof previous);
      } else {
        const Vector sum = sums[row][part];
        for (int lane = 0; lane < kWidth - 1 && lane < remaining; ++lane)
          output[lane] = accumulates ? output[lane] + sum[lane] : sum[lane];
      }
    }
  }
}

template <class T, int kBytes = get_panel_bytes(kIsa)>
void multiply_rows(const WidePanel& panel) {
  if constexpr (constexpr int kVectorBytes = kLanes * 4; kBytes > kVectorBytes)
    if (panel.columns * sizeof(T) <= kVectorBytes) return multiply_rows<T, kVectorBytes>(panel);
  int64_t row = 0;
  // 6 rows give enough accumulators to hide the FMA latency.
  if constexpr (kIsa == Isa::avx2 && T(0.5) != 0)
    for (; row + 6 <= panel.rows && panel.rows - row != 8; row += 6) multiply_tile<T, 6, kBytes>(panel, row);
  for (; row + 4 <= panel.rows; row += 4) multiply_tile<T, 4, kBytes>(panel, row);
  for (; row + 2 <= panel.rows; row += 2) multiply_tile<T, 2, kBytes>(panel, row);
  for (; row < panel.rows; ++row) multiply_tile<T, 1, kBytes>(panel, row);
}

}  // namespace

template <Isa>
void map_doubles(DoubleMap map, double* target, const double* source, int64_t count) {
  switch (map) {
#define OPWELD_CASE(name, value) \
  case DoubleMap::name: return map_array(target, source, count, [](Doubles x) -> Doubles { return value; });
    OPWELD_DOUBLE_MAPS(OPWELD_CASE)
  }
}

template <Isa>
void multiply_wide_panel(const WidePanel& panel) {
  switch (panel.type) {
    case WideType::f64: return multiply_rows<double>(panel);
    case WideType::i64: return multiply_rows<int64_t>(panel);
    case WideType::i32: return multiply_rows<int32_t>(panel);
  }
}

OPWELD_INSTANTIATE(map_doubles);
OPWELD_INSTANTIATE(multiply_wide_panel);

}  // namespace opweld::simd
