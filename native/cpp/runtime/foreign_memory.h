// For memory that another allocator provides, such as NumPy's.
#pragma once

#include <cstddef>
#include <memory>

namespace opweld {

// Returns the pools' idle address space to the system, so that an allocation which has failed can be retried.
void unmap_idle_memory();

// Storage for `bytes` at `data`, which only `owner` references. It can become an output without a copy.
std::shared_ptr<void> adopt_memory(void* data, size_t bytes, std::shared_ptr<void> owner);

}  // namespace opweld
