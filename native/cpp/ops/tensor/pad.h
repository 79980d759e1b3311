#pragma once

#include "runtime/kernel.h"

namespace opweld {

// ONNX's Pad, in the input's layout. Inputs: x, pads, value (optional), axes (optional). mode.
KernelPtr make_pad(const Attributes& attributes);

// DepthToSpace and SpaceToDepth, in the input's layout. op, blocksize, mode.
KernelPtr make_block_shuffle(const Attributes& attributes);

}  // namespace opweld
