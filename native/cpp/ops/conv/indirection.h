#pragma once

#include <vector>

#include "runtime/dims.h"

namespace opweld {

// The input addresses of a convolution that runs as an indirect GEMM, for any element type: element k of the window of
// output pixel r is at input[row_offsets[r] + k_offsets[k]].
struct IndirectionBuffer {
  // The points of a strided array, in row-major order.
  struct Grid {
    Dims counts, strides;
  };

  IndirectionBuffer() = default;
  // For a caller whose pixels are evenly spaced, or that computes the row offsets per block of pixels.
  explicit IndirectionBuffer(const Grid& window);
  IndirectionBuffer(const Grid& window, const Grid& pixels);

  std::vector<int64_t> k_offsets, row_offsets;
};

}  // namespace opweld
