// The interface for python/. runtime/cpu.h and ops/matmul/matmul.h declare the functions that they call.
// A build without oneDNN has stub/without_onednn.cpp instead.
#pragma once

#include <array>

#include "runtime/tensor.h"

namespace opweld::onednn {

// Major, minor and patch.
std::optional<std::array<int, 3>> version();

// A dnnl_engine_t and the calling thread's dnnl_stream_t, for a plugin's kernel.
std::pair<void*, void*> engine_and_stream();

}  // namespace opweld::onednn
