// Reading a mapped file past its end raises SIGBUS, and a model's file is cut short whenever it is copied over.
#pragma once

#include <cstddef>

namespace opweld {

// From now on, pages of this mapping that its file has lost read as zeros. The loader notices the change afterwards.
// Returns a handle for `release_mapping`, which must come before the mapping ends.
void* guard_mapping(const void* start, size_t bytes);
void release_mapping(void* handle);

}  // namespace opweld
