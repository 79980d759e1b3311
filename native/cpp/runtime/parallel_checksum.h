#pragma once

#include "runtime/checksum.h"

namespace opweld {

// The checksum of the checksums of fixed-size chunks. The result does not depend on the thread count.
Checksum compute_parallel_checksum(const char* data, size_t byte_count);

}  // namespace opweld
