// Depthwise convolution of an NCHW tensor, plane by plane. For long rows that is cheaper than changing the layout.
#pragma once

#include "ops/conv/window.h"

namespace opweld {

bool should_convolve_planes(const Tensor& x, const WindowGeometry& geometry);

// `weights` is dense [vectors, taps, lanes], with the channels in the vectors' lanes. The result is dense.
Tensor convolve_planes(const Tensor& x, const WindowGeometry& geometry, const Tensor& weights, const Tensor& bias);

}  // namespace opweld
