// Einsum on float32, as batched matmuls.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// terms: for each input and then the result, a list of integer labels for its axes. -1 is an ellipsis.
// packs: as for matmul.
KernelPtr make_einsum(const Attributes& attributes);

}  // namespace opweld
