#include "gemm/epilogue.h"

#include <algorithm>
#include <cmath>

namespace opweld {

void Epilogue::split_post_ops(const simd::PostOp* items, int count) {
  using simd::MapKind;
  items_ = items;
  count_ = count;
  const simd::PostOp* next = items;
  const auto is_next = [&](MapKind kind) {
    return next != items + count && next->map.kind == kind && next->is_in_place();
  };
  simd::Epilogue& fused = register_epilogue_;
  const auto has_row_operand = [&] {
    return next->y == simd::kOperandSlot && !next->operand.broadcasts_columns &&
           !(image_strides_ && image_strides_[next - items]);
  };
  if (is_next(MapKind::add) && has_row_operand()) {
    fused.addend = next->operand.data;
    fused.addend_stride = next++->operand.row_stride;
  }
  if (is_next(MapKind::relu) || is_next(MapKind::clip)) {
    fused.activation = simd::Epilogue::Activation::clamp;
    fused.low = is_next(MapKind::clip) ? next->map.alpha : 0;
    fused.high = is_next(MapKind::clip) ? next->map.beta : INFINITY;
    ++next;
  } else if (is_next(MapKind::prelu) && has_row_operand() && next->operand.row_stride == 0) {
    fused.activation = simd::Epilogue::Activation::prelu;
    fused.slopes = next++->operand.data;
  } else if (is_next(MapKind::hard_swish)) {
    simd::Map affine{MapKind::linear, 1, 0};
    for (++next; is_next(MapKind::linear); ++next) {
      affine.alpha *= next->map.alpha;
      affine.beta = affine.beta * next->map.alpha + next->map.beta;
    }
    fused.activation = simd::Epilogue::Activation::gate;
    fused.slope = affine.alpha / 6;
    fused.offset = affine.alpha / 2;
    fused.shift = affine.beta;
    fused.low = std::min(affine.alpha, 0.0f);
    fused.high = std::max(affine.alpha, 0.0f);
  }
  first_remaining_ = next - items;
}

void Epilogue::apply_from(int first, float* target, int64_t stride, int64_t row, int64_t column, int64_t rows,
                          int64_t columns) const {
  // Short contiguous rows are joined into one, which fills the vectors.
  if (stride == columns &&
      std::none_of(items_ + first, items_ + count_, [](auto& item) { return item.operand.data; })) {
    columns *= rows;
    rows = 1;
  }
  if (!image_strides_)
    return OPWELD_SIMD(apply_post_ops)({items_ + first, count_ - first}, target, stride, row, column, rows, columns);
  simd::PostOp image_items[simd::kMaxPostOps];
  for (int64_t count; rows > 0; row += count, rows -= count, target += count * stride) {
    count = std::min(rows, image_pixels_ - row % image_pixels_);
    for (int index = first; index < count_; ++index) {
      image_items[index] = items_[index];
      image_items[index].operand.data += row / image_pixels_ * image_strides_[index];
    }
    OPWELD_SIMD(apply_post_ops)({image_items + first, count_ - first}, target, stride, row, column, count, columns);
  }
}

}  // namespace opweld
