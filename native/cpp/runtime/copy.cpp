#include "runtime/copy.h"

#include <cstring>

#include "ukernels/interleave.h"
#include "ukernels/transpose.h"

namespace opweld {

void copy_tile(DType dtype, const TileView& target, const TileView& source, int64_t rows, int64_t columns) {
  if (get_element_size(dtype) == 4 && target.column_stride == 1 && source.row_stride == 1 && source.column_stride > 1 &&
      rows > 3)
    return OPWELD_SIMD(transpose)(target.row<float>(0), target.row_stride, source.row<float>(0), source.column_stride,
                                  rows, columns);
  constexpr int64_t kMaxInlineRowWords = 1024;  // longer rows amortize a call of memcpy
  if (const int words = get_element_size(dtype) / 4;
      words && target.column_stride == 1 && source.column_stride == 1 && columns * words <= kMaxInlineRowWords)
    return OPWELD_SIMD(copy_rows)(target.row<float>(0), target.row_stride * words, source.row<float>(0),
                                  source.row_stride * words, rows, columns * words);
  const auto [min_stride, max_stride] = std::minmax(target.column_stride, source.column_stride);
  if (const int bytes = get_element_size(dtype);
      min_stride == 1 && max_stride > 1 && max_stride <= simd::kMaxInterleaveStride && (bytes == 1 || bytes == 4)) {
    for (int64_t row = 0; row < rows; ++row)
      OPWELD_SIMD(copy_interleaved)(target.bytes + row * target.row_stride * bytes, target.column_stride,
                                    source.bytes + row * source.row_stride * bytes, source.column_stride, columns,
                                    bytes);
    return;
  }
  dispatch_element_size(dtype, [&](auto zero) {
    using T = decltype(zero);
    const int64_t target_stride = target.column_stride, source_stride = source.column_stride;
    for (int64_t row = 0; row < rows; ++row) {
      T* target_row = target.row<T>(row);
      const char* source_row = source.bytes + row * source.row_stride * int64_t{sizeof(T)};
      if (target_stride == 1 && source_stride == 1) {
        std::memcpy(target_row, source_row, columns * sizeof(T));
      } else if (target_stride == 1 && source_stride == 0) {
        std::memcpy(&zero, source_row, sizeof(T));
        if (zero)
          std::fill_n(target_row, columns, zero);
        else
          std::memset(target_row, 0, columns * sizeof(T));
      } else {
        for (int64_t column = 0; column < columns; ++column)
          std::memcpy(target_row + column * target_stride, source_row + column * source_stride * int64_t{sizeof(T)},
                      sizeof(T));
      }
    }
  });
}

void copy_into(const Tensor& target, const Tensor& source) {
  check(target.dtype == source.dtype, "the element types ", target.dtype, " and ", source.dtype, " differ");
  if (const auto& layout = source.blocked ? source.blocked : target.blocked) return layout->copy(target, source);
  const Tensor broadcast_source = source.broadcast_to(target.dims);
  for_each_tile({&target, &broadcast_source}, 0.5f, [&](const Tile& tile) {
    copy_tile(target.dtype, tile.views[0], tile.views[1], tile.rows, tile.columns);
  });
}

Tensor copy_to_dense(const Tensor& tensor, Lifetime lifetime) {
  Tensor copy = Tensor::empty(tensor.dtype, tensor.dims, lifetime);
  copy_into(copy, tensor);
  return copy;
}

Tensor to_dense(const Tensor& tensor) { return tensor.is_dense() ? tensor : copy_to_dense(tensor); }

Tensor to_strided(const Tensor& tensor) { return tensor.blocked ? copy_to_dense(tensor) : tensor; }

Tensor reshape_tensor(const Tensor& tensor, const Dims& shape) {
  std::optional<Tensor> view = tensor.try_reshape(shape);
  if (!view) view = copy_to_dense(tensor).try_reshape(shape);
  return std::move(*view);
}

Tensor to_dense_rows(const Tensor& tensor) {
  const bool has_dense_rows = tensor.rank() == 0 || tensor.dims.back() == 1 || tensor.strides.back() == 1;
  return has_dense_rows && !tensor.blocked ? tensor : copy_to_dense(tensor);
}

}  // namespace opweld
