// Replaces the sources in onednn/ in a build without oneDNN.
#include "onednn/onednn.h"
#include "ops/matmul/matmul.h"
#include "runtime/cpu.h"

namespace opweld::onednn {

std::optional<bool> query_extension(Extension) { return {}; }
std::optional<std::array<int, 3>> version() { return {}; }
Multiply make_multiply(bool) { return {}; }
std::pair<void*, void*> engine_and_stream() { return {}; }

}  // namespace opweld::onednn
