// Element-wise float32 functions on tiles: the one implementation behind operators, chains and post-ops.
#pragma once

#include "ukernels/isa.h"

namespace opweld::simd {

// X(name, expression in x, y, alpha and beta)
#define OPWELD_BINARY_MAPS(X)                                                                       \
  X(add, x + y)                                                                                                 \
  X(sub, x - y)                                                                                                 \
  X(mul, x * y)                                                                                                 \
  X(div, x / y)                                                                                                 \
  X(min, y != y ? y : min_vec(x, y))                                                                                                 \
  X(max, y != y ? y : max_vec(x, y))                                                                                                 \
  X(prelu, x < 0.0f ? x * y : x)                                                                                                 \
  X(less, x < y ? splat(1.0f) : Vec{})                                                                                                 \
  X(less_equal, x <= y ? splat(1.0f) : Vec{})                                                                                                 \
  X(equal, x == y ? splat(1.0f) : Vec{})                                                                                                 \
  X(keep_if, y != 0.0f ? x : splat(-0.0f)) /* adding -0 changes nothing, so Where is a sum of these two */ \
  X(keep_unless, y != 0.0f ? splat(-0.0f) : x)                                                                                                 \
  X(pow, power(x, y))

#define OPWELD_UNARY_MAPS(X) \
  X(identity, x)                          \
  X(relu, max_vec(x, Vec{}))                          \
  X(leaky_relu, x < 0.0f ? x * alpha : x)                          \
  X(clip, clamp(x, alpha, beta))                          \
  X(linear, x * alpha + (beta == 0.0f ? -0.0f : beta))                          \
  X(abs, abs(x))                          \
  X(neg, -x)                          \
  X(square, x * x)                          \
  X(cube, x * x * x)                          \
  X(sqrt, OPWELD_PER_LANE(__builtin_sqrtf))                          \
  X(reciprocal, 1.0f / x)                          \
  X(exp, exp(x))                          \
  X(log, log(x))                          \
  X(erf, erf(x))                          \
  X(tanh, tanh(x))                          \
  X(sigmoid, sigmoid(x))                          \
  X(gelu_erf, gelu_erf(x))                          \
  X(gelu_tanh, gelu_tanh(x))                          \
  X(swish, swish(x, alpha))                          \
  X(hard_swish, x * clamp(x * (1.0f / 6) + 0.5f, 0.0f, 1.0f))                          \
  X(hard_sigmoid, clamp(x * alpha + beta, 0.0f, 1.0f))                          \
  X(mish, mish(x))                          \
  X(softplus, softplus(x))                          \
  X(softsign, x / (1.0f + abs(x)))                          \
  X(elu, x > 0.0f ? x * beta : (exp(x) - 1.0f) * (alpha * beta))                          \
  X(floor, OPWELD_PER_LANE(__builtin_floorf))                          \
  X(ceil, OPWELD_PER_LANE(__builtin_ceilf))                          \
  X(round, OPWELD_PER_LANE(__builtin_nearbyintf))                          \
  X(sin, compute_sine(x, 0))                          \
  X(cos, compute_sine(x, 1))                          \
  X(tan, compute_sine(x, 0) / compute_sine(x, 1))                          \
  X(atan, compute_atan(x))                          \
  X(sign, x > 0.0f ? splat(1.0f) : x < 0.0f ? splat(-1.0f) : x)                          \
  X(asin, OPWELD_PER_LANE(__builtin_asinf))                          \
  X(acos, OPWELD_PER_LANE(__builtin_acosf))                          \
  X(sinh, OPWELD_PER_LANE(__builtin_sinhf))                          \
  X(cosh, OPWELD_PER_LANE(__builtin_coshf))                          \
  X(asinh, OPWELD_PER_LANE(__builtin_asinhf))                          \
  X(acosh, OPWELD_PER_LANE(__builtin_acoshf))                          \
  X(atanh, OPWELD_PER_LANE(__builtin_atanhf))

#define OPWELD_MAP_NAME(name, value) name,
enum class MapKind : uint8_t { OPWELD_BINARY_MAPS(OPWELD_MAP_NAME) OPWELD_UNARY_MAPS(OPWELD_MAP_NAME) };
#undef OPWELD_MAP_NAME

struct Map {
  MapKind kind;
  float alpha, beta;
};

// A matrix view. Each row is contiguous, or one element that is broadcast over the columns.
struct Operand {
  const float* data;
  int64_t row_stride;
  bool broadcasts_columns;
};

// `target` may alias x or y.
template <Isa>
void map_tile(const Map& map, float* target, int64_t row_stride, const Operand& x, const Operand& y, int64_t rows,
              int64_t columns);

constexpr int kOperandSlot = -1;  // refers to PostOp::operand
constexpr int kMaxPostOps = 48;

// A post-op with its operand, which is indexed as the whole result matrix is.
struct PostOp {
  Map map;
  Operand operand;
  // The slots that it reads and writes. Slot 0 is the result tile, and the others are scratch tiles.
  int8_t x = 0, y = kOperandSlot, target = 0;

  bool is_in_place() const { return x == 0 && y <= 0 && target == 0; }
};

struct PostOpList {
  const PostOp* items;
  int count;
};

// In place, on a tile whose first element is at (first_row, first_column) of the result.
template <Isa>
void apply_post_ops(PostOpList post_ops, float* tile, int64_t row_stride, int64_t first_row, int64_t first_column,
                    int64_t rows, int64_t columns);

// Applies in-place add, sub and mul post-ops to x, with the intermediate results in vector registers.
template <Isa>
void map_arithmetic(PostOpList post_ops, float* target, int64_t row_stride, const Operand& x, int64_t rows,
                    int64_t columns);

}  // namespace opweld::simd
