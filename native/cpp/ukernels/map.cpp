#include "ukernels/map.h"

#include "ukernels/doubles.h"
#include "ukernels/functions.h"
#include "ukernels/gelu_table.h"
#include "ukernels/trigonometry.h"

namespace opweld::simd {
namespace {

// Computed in float64 to 10 digits, so a result that is representable in float32 is exact.
Vec power(Vec x, Vec y) {
  using Half = float __attribute__((vector_size(kLanes * 2)));
  union Halves {
    Vec vector;
    Half halves[2];
  };
  const IntVec exponent = ((IntVec)x - 0x3f3504f3) >> 23;  // leaves a mantissa in [sqrt(1/2), sqrt(2))
  const Halves mantissas{(Vec)((IntVec)x - exponent * (1 << 23))}, exponents{__builtin_convertvector(exponent, Vec)},
      factors{y};
  Halves result;
  OPWELD_UNROLL
  for (int half = 0; half < 2; ++half) {
    const auto to_f64 = [=](const Halves& source) { return __builtin_convertvector(source.halves[half], Doubles); };
    const Doubles ratio = (to_f64(mantissas) - 1) / (to_f64(mantissas) + 1);
    Doubles series{};
    OPWELD_UNROLL
    for (int term = 15; term > 0; term -= 2) series = series * (ratio * ratio) + 2.0 / term;
    const Doubles product = (to_f64(exponents) * 0.6931471805599453 + series * ratio) * to_f64(factors);
    const Exponential<9> parts(product < -200.0 ? Doubles{} - 200 : product > 200.0 ? Doubles{} + 200 : product);
    result.halves[half] = __builtin_convertvector((1 + parts.excess) * make_power_of_two(parts.power), Half);
  }
  // powf handles x that is negative, zero, subnormal or not finite, and y that is not finite.
  const IntVec is_special = ~((x >= 0x1p-126f) & (x < kInfinity) & (abs(y) < kInfinity));
  if (!is_any_lane_set(is_special)) return result.vector;
  for (int lane = 0; lane < kLanes; ++lane)
    if (is_special[lane]) result.vector[lane] = __builtin_powf(x[lane], y[lane]);
  return result.vector;
}

// Functions of a few instructions. Unless it is unrolled, their loop takes up to 1.4 times as long when its code
// crosses a cache line.
constexpr bool is_cheap(MapKind kind) { return kind <= MapKind::cube && kind != MapKind::pow; }

template <MapKind kKind, bool kBroadcastsX, bool kBroadcastsY, class Function>
[[gnu::flatten]] void map_rows(float* target, int64_t row_stride, Operand x, Operand y, int64_t rows, int64_t columns,
                               Function function) {
  for (; rows > 0; --rows, target += row_stride, x.data += x.row_stride, y.data += y.row_stride) {
    const Vec first_x = kBroadcastsX ? splat(*x.data) : Vec{}, first_y = kBroadcastsY ? splat(*y.data) : Vec{};
    const auto map_vector = [&](int64_t column, int lanes) {
      const Vec a = kBroadcastsX ? first_x : load(x.data + column, lanes);
      store(target + column, function(a, kBroadcastsY ? first_y : load(y.data + column, lanes)), lanes);
    };
    if constexpr (is_cheap(kKind))
      for_vectors_unrolled(columns, map_vector);
    else
      for_vectors(columns, map_vector);
  }
}

template <MapKind kKind, class Function>
void map_binary(float* target, int64_t row_stride, const Operand& x, const Operand& y, int64_t rows, int64_t columns,
                Function function) {
  if (x.broadcasts_columns && y.broadcasts_columns)
    map_rows<kKind, true, true>(target, row_stride, x, y, rows, columns, function);
  else if (x.broadcasts_columns)
    map_rows<kKind, true, false>(target, row_stride, x, y, rows, columns, function);
  else if (y.broadcasts_columns)
    map_rows<kKind, false, true>(target, row_stride, x, y, rows, columns, function);
  else
    map_rows<kKind, false, false>(target, row_stride, x, y, rows, columns, function);
}

// Applies all post-ops to kVectors vectors of one row. `lanes` is less than kLanes only if kVectors is 1.
template <int kVectors>
OPWELD_INLINE void map_arithmetic_block(PostOpList post_ops, float* target, const Operand& x, int64_t row,
                                        int64_t column, int lanes) {
  Vec values[kVectors];
  const float* source = x.data + row * x.row_stride;
  OPWELD_UNROLL
  for (int index = 0; index < kVectors; ++index)
    values[index] = x.broadcasts_columns ? splat(*source) : load(source + column + index * kLanes, lanes);
  for (const PostOp* item = post_ops.items; item != post_ops.items + post_ops.count; ++item) {
    const float* y = item->operand.data + row * item->operand.row_stride;
    const auto apply = [&](auto function) OPWELD_INLINED {
      if (item->operand.broadcasts_columns) {
        OPWELD_UNROLL
        for (int index = 0; index < kVectors; ++index) values[index] = function(values[index], splat(*y));
        return;
      }
      OPWELD_UNROLL
      for (int index = 0; index < kVectors; ++index)
        values[index] = function(values[index], load(y + column + index * kLanes, lanes));
    };
    if (item->map.kind == MapKind::mul)
      apply([](Vec a, Vec b) { return a * b; });
    else if (item->map.kind == MapKind::add)
      apply([](Vec a, Vec b) { return a + b; });
    else
      apply([](Vec a, Vec b) { return a - b; });
  }
  OPWELD_UNROLL
  for (int index = 0; index < kVectors; ++index) store(target + column + index * kLanes, values[index], lanes);
}

Operand get_tile_operand(Operand operand, int64_t row, int64_t column) {
  if (operand.data) operand.data += row * operand.row_stride + (operand.broadcasts_columns ? 0 : column);
  return operand;
}

// For post-ops that use scratch slots. The tile is processed in blocks, so that all slots fit in the L1 cache.
[[gnu::noinline]] void apply_with_scratch(PostOpList post_ops, int scratch_count, float* tile, int64_t row_stride,
                                          int64_t first_row, int64_t first_column, int64_t rows, int64_t columns) {
  constexpr int64_t kScratchElements = 2048;
  alignas(64) float scratch[kScratchElements];
  const int64_t slot_size = kScratchElements / scratch_count / kLanes * kLanes;
  const int64_t width = min((columns + kLanes - 1) / kLanes * kLanes, slot_size), height = slot_size / width;
  for (int64_t row = 0; row < rows; row += height)
    for (int64_t column = 0; column < columns; column += width)
      for (const PostOp* item = post_ops.items; item != post_ops.items + post_ops.count; ++item) {
        const auto get_address = [&](int slot) {
          return slot ? scratch + (slot - 1) * slot_size : tile + row * row_stride + column;
        };
        const auto get_argument = [&](int slot) {
          return slot == kOperandSlot ? get_tile_operand(item->operand, first_row + row, first_column + column)
                                      : Operand{get_address(slot), slot ? width : row_stride, false};
        };
        map_tile<kIsa>(item->map, get_address(item->target), item->target ? width : row_stride, get_argument(item->x),
                       get_argument(item->y), min(height, rows - row), min(width, columns - column));
      }
}

}  // namespace

#define OPWELD_PER_LANE(function) map_each_lane(x, [](float item) { return function(item); })

template <Isa>
void map_tile(const Map& map, float* target, int64_t row_stride, const Operand& first, const Operand& second,
              int64_t rows, int64_t columns) {
  const float alpha = map.alpha, beta = map.beta;
  Operand input = first;
  if (map.kind >= MapKind::identity && first.broadcasts_columns) {
    map_rows<MapKind::identity, true, true>(target, row_stride, first, first, rows, columns,
                                            [](Vec x, Vec) { return x; });
    input = {target, row_stride, false};
  }
  if (map.kind == MapKind::gelu_erf) return compute_gelu_rows(target, row_stride, input, rows, columns);
  switch (map.kind) {
#define OPWELD_CASE(name, value)                                                       \
  case MapKind::name:                                                                  \
    return map_binary<MapKind::name>(target, row_stride, first, second, rows, columns, \
                                     [](Vec x, Vec y) -> Vec { return value; });
    OPWELD_BINARY_MAPS(OPWELD_CASE)
#undef OPWELD_CASE
#define OPWELD_CASE(name, value)                                                                 \
  case MapKind::name:                                                                            \
    return map_rows<MapKind::name, false, true>(target, row_stride, input, input, rows, columns, \
                                                [=](Vec x, Vec) -> Vec { return value; });
    OPWELD_UNARY_MAPS(OPWELD_CASE)
  }
}

template <Isa isa>
void apply_post_ops(PostOpList post_ops, float* tile, int64_t row_stride, int64_t first_row, int64_t first_column,
                    int64_t rows, int64_t columns) {
  const PostOp* const end = post_ops.items + post_ops.count;
  int scratch_count = 0;
  for (const PostOp* item = post_ops.items; item != end; ++item) scratch_count = max<int>(scratch_count, item->target);
  if (scratch_count > 0 && columns > 0)
    return apply_with_scratch(post_ops, scratch_count, tile, row_stride, first_row, first_column, rows, columns);
  for (const PostOp* item = post_ops.items; item != end; ++item) {
    const Operand result{tile, row_stride, false}, operand = get_tile_operand(item->operand, first_row, first_column);
    map_tile<isa>(item->map, tile, row_stride, item->x ? operand : result, item->y ? operand : result, rows, columns);
  }
}

template <Isa>
void map_arithmetic(PostOpList post_ops, float* target, int64_t row_stride, const Operand& x, int64_t rows,
                    int64_t columns) {
  for (int64_t row = 0; row < rows; ++row, target += row_stride) {
    int64_t column = 0;
    for (; column + 8 * kLanes <= columns; column += 8 * kLanes)
      map_arithmetic_block<8>(post_ops, target, x, row, column, kLanes);
    for (; column + 4 * kLanes <= columns; column += 4 * kLanes)
      map_arithmetic_block<4>(post_ops, target, x, row, column, kLanes);
    for (; column + 2 * kLanes <= columns; column += 2 * kLanes)
      map_arithmetic_block<2>(post_ops, target, x, row, column, kLanes);
    for (; column < columns; column += kLanes)
      map_arithmetic_block<1>(post_ops, target, x, row, column, min<int64_t>(kLanes, columns - column));
  }
}

OPWELD_INSTANTIATE(map_tile);
OPWELD_INSTANTIATE(apply_post_ops);
OPWELD_INSTANTIATE(map_arithmetic);

}  // namespace opweld::simd
