#pragma once

#include <cstdint>

namespace trees {

constexpr int64_t kTileRows = 512;

// Up to kTileRows rows of the input.
template <class Real>
struct Tile {
  const Real* data;
  int64_t rows, row_stride;
};

// A row of a tile, and its current node. In a result, node_index holds the leaf's payload.
struct Cursor {
  uint32_t node_index;
  uint16_t row, output_index;  // output_index is the cursor's position in the results
};

}  // namespace trees
