// NonMaxSuppression. Attributes and inputs are ONNX's.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

KernelPtr make_non_max_suppression(const Attributes& attributes);

}  // namespace opweld
