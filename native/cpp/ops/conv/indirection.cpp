#include "ops/conv/indirection.h"

namespace opweld {

static std::vector<int64_t> compute_offsets(const IndirectionBuffer::Grid& grid) {
  std::vector<int64_t> offsets(grid.counts.product());
  if (grid.counts.empty() || offsets.empty()) return offsets;
  int64_t filled = grid.counts.back();
  for (int64_t index = 0, stride = grid.strides[grid.counts.size() - 1]; index < filled; ++index)
    offsets[index] = index * stride;
  for (int axis = grid.counts.size() - 2; axis >= 0; filled *= grid.counts[axis--])
    for (int64_t index = 1; index < grid.counts[axis]; ++index)
      for (int64_t inner = 0, shift = index * grid.strides[axis]; inner < filled; ++inner)
        offsets[index * filled + inner] = offsets[inner] + shift;
  return offsets;
}

IndirectionBuffer::IndirectionBuffer(const Grid& window) : k_offsets(compute_offsets(window)) {}

IndirectionBuffer::IndirectionBuffer(const Grid& window, const Grid& pixels)
    : k_offsets(compute_offsets(window)), row_offsets(compute_offsets(pixels)) {}

}  // namespace opweld
