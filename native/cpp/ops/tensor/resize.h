#pragma once

#include "ops/tensor/resampling.h"

namespace opweld {

// ONNX's Resize, in the input's layout: any element type in the mode "nearest", and float32, int32 or bytes in the
// others. Inputs: x, roi, scales, sizes (all but x optional). ONNX's attributes.
KernelPtr make_resize(const Attributes& attributes);

}  // namespace opweld
