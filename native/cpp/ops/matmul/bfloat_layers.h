// FC layers and convolutions that round both operands to bfloat16, and accumulate in float32.
// Inputs: float32 x, then the post-ops' operands. Attributes: float32 weights and bias, and post_ops.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// row_axes: as for the other FC layers. k must be even.
KernelPtr make_bfloat_fc(const Attributes& attributes);

// group and the window's attributes, as for Conv. A group has an even number of input channels.
KernelPtr make_bfloat_convolution(const Attributes& attributes);

}  // namespace opweld
