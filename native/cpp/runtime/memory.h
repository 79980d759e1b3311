// The tensor allocator: its pools and its memory limit.
#pragma once

#include <cstddef>
#include <memory>

namespace opweld {

// Weights have a separate pool, and small outputs for the caller use the heap, so that neither pins the pages that
// requests allocate and free.
enum class Lifetime { request, session, caller };

// Aligned to a cache line, and uninitialized. Throws Error if the limit or the system's memory is exceeded.
std::shared_ptr<void> allocate(size_t bytes, Lifetime lifetime = Lifetime::request);

// Whether an output of `bytes` can retain `storage` without pinning much more memory than that.
bool can_retain_storage(const std::shared_ptr<void>& storage, size_t bytes);

// Sets the maximum total size of all tensors of all sessions.
void set_memory_limit(size_t bytes);

// Call after a load. Releases its freed memory, and lets Linux move the weights to huge pages in the background.
// Those are slightly faster to read, but requesting them eagerly doubles the load time in a virtual machine.
void trim_memory_after_load();

// Takes the page faults for `bytes` of the first request's memory now, because they cost more than most steps.
void prefault_memory(size_t bytes);

// Call after a request. Releases the pages whose idle timeout has expired.
void release_expired_memory();

// Releases all pages that no tensor uses.
void release_idle_memory();

}  // namespace opweld
