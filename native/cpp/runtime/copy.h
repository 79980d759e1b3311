// Copies between layouts.
#pragma once

#include "runtime/tiling.h"

namespace opweld {

// `source` is broadcast to the target's shape. It may be unaligned, as weights in a file are.
void copy_into(const Tensor& target, const Tensor& source);
void copy_tile(DType dtype, const TileView& target, const TileView& source, int64_t rows, int64_t columns);

Tensor copy_to_dense(const Tensor& tensor, Lifetime lifetime = Lifetime::request);

// These return the tensor itself if it already has the requested layout.
Tensor to_dense(const Tensor& tensor);
Tensor to_strided(const Tensor& tensor);
Tensor reshape_tensor(const Tensor& tensor, const Dims& shape);
// With a stride of 1 along the last axis.
Tensor to_dense_rows(const Tensor& tensor);

}  // namespace opweld
