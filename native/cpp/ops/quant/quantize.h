// Conversions between float32 and 8-bit or 16-bit integers. Results keep the layout of their input.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// ONNX's QuantizeLinear and DequantizeLinear, per tensor or per `axis`. to: the type to quantize to.
KernelPtr make_quantize(const Attributes& attributes);
KernelPtr make_dequantize(const Attributes& attributes);

// ONNX's DynamicQuantizeLinear.
KernelPtr make_dynamic_quantize(const Attributes& attributes);

// The same for each index of the first row_axes axes separately. The scales and zero points have x's shape with 1 for
// the other axes. A row with a NaN or an infinity gets a scale of NaN.
KernelPtr make_quantize_rows(const Attributes& attributes);

}  // namespace opweld
