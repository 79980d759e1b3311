// Concat and Tile. Attributes and inputs are ONNX's.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

KernelPtr make_concat(const Attributes& attributes);
KernelPtr make_tile(const Attributes& attributes);

}  // namespace opweld
