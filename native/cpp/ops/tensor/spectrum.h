// STFT of a real signal.
#pragma once

#include "runtime/kernel.h"

namespace opweld {

// Inputs: the signal and the frame step. length: of a frame.
// kernel: takes [batch, frames, length], and gives the real and imaginary parts of each frame's bins in turn.
KernelPtr make_stft(const Attributes& attributes);

}  // namespace opweld
