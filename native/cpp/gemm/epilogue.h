// A matmul's post-ops, split into those that a micro-kernel applies in registers and the remaining ones.
#pragma once

#include "ukernels/epilogue.h"

namespace opweld {

// Borrows its post-ops. Rows and columns are those of the whole result.
class Epilogue {
 public:
  Epilogue() = default;
  Epilogue(const simd::PostOp* items, int count) { split_post_ops(items, count); }
  explicit Epilogue(simd::PostOpList list) : Epilogue(list.items, list.count) {}

  // The post-ops that run in registers, for the tile at (row, column).
  simd::Epilogue get_register_epilogue(int64_t row, int64_t column) const {
    simd::Epilogue result = register_epilogue_;
    if (result.addend) result.addend += row * result.addend_stride + column;
    if (result.slopes) result.slopes += column;
    return result;
  }
  // These apply the remaining post-ops, or all, to results that are stored at `target`.
  void apply_remaining(float* target, int64_t stride, int64_t row, int64_t column, int64_t rows,
                       int64_t columns) const {
    if (first_remaining_ < count_) apply_from(first_remaining_, target, stride, row, column, rows, columns);
  }
  void apply_all(float* target, int64_t stride, int64_t row, int64_t column, int64_t rows, int64_t columns) const {
    apply_from(0, target, stride, row, column, rows, columns);
  }
  // The same pair of functions for a micro-kernel that applies only the addend.
  simd::Epilogue get_addend_epilogue(int64_t row, int64_t column) const {
    return {get_register_epilogue(row, column).addend, register_epilogue_.addend_stride};
  }
  void apply_after_addend(float* target, int64_t stride, int64_t row, int64_t column, int64_t rows,
                          int64_t columns) const {
    const int first = register_epilogue_.addend ? 1 : 0;
    if (first < count_) apply_from(first, target, stride, row, column, rows, columns);
  }

 protected:
  void split_post_ops(const simd::PostOp* items, int count);

  // Null unless an operand has one row per image. Otherwise each post-op's stride between those rows, or 0.
  const int64_t* image_strides_ = nullptr;
  int64_t image_pixels_ = 0;

 private:
  void apply_from(int first, float* target, int64_t stride, int64_t row, int64_t column, int64_t rows,
                  int64_t columns) const;

  const simd::PostOp* items_ = nullptr;
  int count_ = 0, first_remaining_ = 0;
  simd::Epilogue register_epilogue_;
};

}  // namespace opweld
