// RoiAlign and GridSample. Attributes and inputs are ONNX's. Results are channels-last.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// In the mode "avg".
KernelPtr make_roi_align(const Attributes& attributes);
// On two or three axes.
KernelPtr make_grid_sample(const Attributes& attributes);

}  // namespace opweld
