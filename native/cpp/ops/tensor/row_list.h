// Packed rows. A tensor [batch, ..., tokens, ...] that keeps only the rows where a bool [batch, tokens] tensor is
// true has the shape [1, ..., rows, ...], with the rows in their order. opweld_native.rows describes the kernels.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

struct RowList {
  int64_t batch, tokens;
  std::vector<int64_t> starts;     // per sequence its first packed row, and the total at the end
  std::vector<int64_t> positions;  // per packed row, its token index in its sequence

  explicit RowList(const Tensor& live);
  int64_t size() const { return starts.back(); }
};

}  // namespace opweld
