// Visits several strided tensors of one shape together, in two-dimensional tiles.
#pragma once

#include <vector>

#include "runtime/parallel.h"
#include "runtime/tensor.h"

namespace opweld {

// One tensor's part of a tile. Strides are in elements.
struct TileView {
  char* bytes;
  int64_t row_stride, column_stride;

  template <class T>
  T* row(int64_t index) const {
    return reinterpret_cast<T*>(bytes) + index * row_stride;
  }
};

struct Tile {
  static constexpr int kMaxTensors = 16;
  static constexpr int64_t kMaxElements = 2048;  // of a small tile, which fits in scratch memory

  // Large tiles cost less to set up, and read memory in longer runs.
  enum class Size { small, large };

  int64_t rows, columns;
  TileView views[kMaxTensors];
};

// Visits the first tensor in memory order, in parallel. The others are broadcast to its shape.
// `cost` is the work per element, where a copy is 1/2.
void for_each_tile(const std::vector<const Tensor*>& tensors, float cost, Callback<const Tile&> visit,
                   Tile::Size tiles = Tile::Size::large);

// Visits {result, inputs...} for an element-wise operator. The result has the layout of the largest input, and reuses
// an input's memory if possible. Along an axis that all inputs broadcast, it is computed once.
Tensor map_tensors(DType dtype, const std::vector<const Tensor*>& inputs, float cost, Callback<const Tile&> visit,
                   Tile::Size tiles = Tile::Size::large);

}  // namespace opweld
