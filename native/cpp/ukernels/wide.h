// Vector code for the types beside float32 that models compute in.
#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

// ONNX's name of the operator, and its value in terms of the vector x.
// clang-format off
#define OPWELD_DOUBLE_MAPS(X) \
  X(Exp, exp(x)) \
  X(Log, log(x)) \
  X(Tanh, tanh(x)) \
  X(Sigmoid, sigmoid(x)) \
  X(Softplus, softplus(x)) \
  X(Relu, x < 0.0 ? Doubles{} : x) \
  X(Reciprocal, 1.0 / x) \
  X(Round, OPWELD_EACH(nearbyint)) \
  X(Sqrt, OPWELD_EACH(sqrt)) \
  X(Floor, OPWELD_EACH(floor)) \
  X(Ceil, OPWELD_EACH(ceil)) \
  X(Erf, OPWELD_EACH(erf)) \
  X(Sin, OPWELD_EACH(sin)) \
  X(Cos, OPWELD_EACH(cos)) \
  X(Tan, OPWELD_EACH(tan)) \
  X(Asin, OPWELD_EACH(asin)) \
  X(Acos, OPWELD_EACH(acos)) \
  X(Atan, OPWELD_EACH(atan)) \
  X(Sinh, OPWELD_EACH(sinh)) \
  X(Cosh, OPWELD_EACH(cosh))
// clang-format on

#define OPWELD_DOUBLE_MAP_NAME(name, value) name,
enum class DoubleMap { OPWELD_DOUBLE_MAPS(OPWELD_DOUBLE_MAP_NAME) };
#undef OPWELD_DOUBLE_MAP_NAME

// The target may be the source.
template <Isa>
void map_doubles(DoubleMap map, double* target, const double* source, int64_t count);

enum class WideType { f64, i64, i32 };

// The bytes of a row of the register tile.
constexpr int get_panel_bytes(Isa isa) { return get_lane_count(isa) * 4 * (isa == Isa::avx512 ? 4 : 2); }

// c[rows, columns] += a[rows, depth] * b[depth, columns], where each row of b can be read for get_panel_bytes.
// Strides count elements.
struct WidePanel {
  WideType type;
  int64_t rows, depth, columns;
  const void *a, *b;
  void* c;
  int64_t a_row_stride, a_column_stride, b_stride, c_stride;
  bool accumulates;
};

template <Isa>
void multiply_wide_panel(const WidePanel& panel);

}  // namespace opweld::simd
