// RandomNormal, RandomUniform and their -Like forms.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// op, mean, scale, low, high, seed, shape: as in ONNX. Results are float32.
// With a seed, every session gives the same sequence of results.
KernelPtr make_random(const Attributes& attributes);

// sample_size, seed, and to: NumPy's name of the result's element type.
KernelPtr make_multinomial(const Attributes& attributes);

}  // namespace opweld
