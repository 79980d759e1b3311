#pragma once

#include "runtime/kernel.h"

namespace opweld {

// op: Softmax or LogSoftmax. axis: as in ONNX.
KernelPtr make_softmax(const Attributes& attributes);

}  // namespace opweld
