// Reductions and scans. Attributes and inputs are ONNX's.
#pragma once

#include "runtime/kernel.h"
#include "runtime/parallel.h"
#include "ukernels/folds.h"

namespace opweld {

using simd::Fold;

// Reduces the axes in the bitmask `axes`, which have size 1 in the result.
Tensor reduce(const Tensor& input, unsigned axes, Fold fold);

// op: any of the Reduce operators. ReduceL2 and the logarithms are for float32.
KernelPtr make_reduce(const Attributes& attributes);
KernelPtr make_lp_normalization(const Attributes& attributes);
// op: ArgMax or ArgMin.
KernelPtr make_arg_extreme(const Attributes& attributes);
KernelPtr make_cumulative_sum(const Attributes& attributes);

// A dense tensor seen as [outer, length, inner] around one axis.
struct AxisSplit {
  int64_t outer, length, inner;
  AxisSplit(const Dims& dims, int axis)
      : outer(dims.slice(0, axis).product()), length(dims[axis]), inner(dims.slice(axis + 1, dims.size()).product()) {}

  // Calls body(outer_index, first_column, column_count) in parallel, on tiles of at most 512 columns. `cost` is the
  // work per element.
  void for_each_column_tile(int cost, Callback<int64_t, int64_t, int64_t> body) const;
};

}  // namespace opweld
