#include "runtime/memory.h"

#include <malloc.h>
#include <pthread.h>

#include <cstdlib>

#include "runtime/dims.h"
#include "runtime/foreign_memory.h"
#include "runtime/parallel.h"
#include "runtime/pool.h"

namespace opweld {
namespace {

constexpr size_t kAlignment = 64;
constexpr size_t kAddressSpace = size_t{1} << 47;
#ifdef __SANITIZE_ADDRESS__
constexpr size_t kMinPooledBytes = ~size_t{0};  // lets the sanitizer see each tensor's bounds
#else
constexpr size_t kMinPooledBytes = 2048;
#endif
// For a larger output, a copy and its page faults would cost more than the fragmentation that it causes in the pool.
constexpr size_t kMinPooledOutputBytes = std::max<size_t>(kMinPooledBytes, 64 << 10);

// Never destroyed: arrays that Python holds may outlive this library's statics.
Pool &request_pool = *new Pool, &weight_pool = *new Pool;

void lock_pools() {
  for (Pool* pool : {&request_pool, &weight_pool}) pool->lock_for_fork();
}

template <bool kInChild>
void unlock_pools() {
  for (Pool* pool : {&request_pool, &weight_pool}) pool->unlock_after_fork(kInChild);
}

const int fork_handlers = pthread_atfork(lock_pools, unlock_pools<false>, unlock_pools<true>);

std::atomic<size_t> max_bytes = kAddressSpace;

struct Deleter {
  Pool* pool;  // null for the heap
  size_t bytes;

  void operator()(void* block) const { pool ? pool->free_block(static_cast<char*>(block), bytes) : std::free(block); }
};

struct AdoptedDeleter {
  size_t bytes;
  std::shared_ptr<void> owner;

  void operator()(void*) { owner.reset(); }
};

// Calls `try_allocate` again, after unmapping idle memory, if it returns null.
template <class Function>
auto allocate_with_retry(size_t bytes, const Function& try_allocate) {
  if (const auto block = try_allocate()) return block;
  unmap_idle_memory();
  const auto block = try_allocate();
  check(block != nullptr, "out of memory: cannot allocate ", bytes, " bytes");
  return block;
}

// The block has capacity for `bytes` after alignment to kAlignment.
void* allocate_from_heap(size_t bytes) {
#ifdef __SANITIZE_ADDRESS__
  void* block = nullptr;
  return posix_memalign(&block, kAlignment, std::max<size_t>(bytes, 1)) ? nullptr : block;
#else
  return std::malloc(bytes + kAlignment);  // glibc's thread cache does not serve posix_memalign
#endif
}

size_t get_resident_bytes() { return request_pool.resident() + weight_pool.resident(); }

}  // namespace

std::shared_ptr<void> allocate(size_t bytes, Lifetime lifetime) {
  // Linux overcommits memory, and kills the process when the pages are touched.
  const size_t used = request_pool.used() + weight_pool.used(), limit = max_bytes;
  check(bytes <= limit && used + bytes <= limit, "out of memory: a tensor needs ", bytes, " bytes, with ", used,
        " in use of the ", limit, " that this process may have");
  if (bytes < (lifetime == Lifetime::caller ? kMinPooledOutputBytes : kMinPooledBytes)) {
    void* const start = allocate_with_retry(bytes, [&] { return allocate_from_heap(bytes); });
    const std::shared_ptr<void> owner(start, Deleter{nullptr, bytes});
    return {owner, reinterpret_cast<void*>(round_up(reinterpret_cast<intptr_t>(start), kAlignment))};
  }
  Pool& pool = lifetime == Lifetime::session ? weight_pool : request_pool;
  bytes = round_up(bytes, kAlignment);
  const size_t before = get_resident_bytes();
  std::shared_ptr<void> block(allocate_with_retry(bytes, [&] { return pool.allocate_block(bytes); }),
                              Deleter{&pool, bytes});
  // Idle pages get only half of the capacity left under the limit: the rest of the process needs memory too.
  if (const size_t after = get_resident_bytes(); after > before && after > (used + bytes + limit) / 2)
    release_idle_memory();
  return block;
}

std::shared_ptr<void> adopt_memory(void* data, size_t bytes, std::shared_ptr<void> owner) {
  return {data, AdoptedDeleter{bytes, std::move(owner)}};
}

bool can_retain_storage(const std::shared_ptr<void>& storage, size_t bytes) {
  if (const auto* adopted = std::get_deleter<AdoptedDeleter>(storage)) return adopted->bytes <= bytes + bytes / 8;
  const Deleter* block = std::get_deleter<Deleter>(storage);
  return block && block->bytes <= bytes + bytes / 8 && (!block->pool || bytes >= kMinPooledOutputBytes);
}

void set_memory_limit(size_t bytes) { max_bytes = std::min(bytes, kAddressSpace); }

void trim_memory_after_load() {
  weight_pool.release_idle();
  weight_pool.allow_huge_pages();
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void prefault_memory(size_t bytes) {
  constexpr size_t kMinBytes = 4 << 20, kMaxBytes = 512 << 20, kPageBytes = 4096;
  const size_t used = request_pool.used() + weight_pool.used(), limit = max_bytes;
  bytes = std::min({bytes, kMaxBytes, used < limit ? (limit - used) / 8 : 0}) / kPageBytes * kPageBytes;
  if (bytes < std::max(kMinBytes, kMinPooledBytes) || request_pool.resident() >= request_pool.used() + bytes) return;
  request_pool.release_idle();  // otherwise some tensors would be placed in fragmented idle pages
  char* const block = request_pool.allocate_block(bytes);
  if (!block) return;
  parallel_for(bytes / kPageBytes, bytes, [&](int64_t begin, int64_t end) {
    for (int64_t page = begin; page < end; ++page) block[page * kPageBytes] = 0;
  });
  request_pool.free_block(block, bytes, /*is_prefaulted=*/true);
}

void release_expired_memory() { request_pool.advance_clock(); }

void unmap_idle_memory() {
  request_pool.unmap_idle();
  weight_pool.unmap_idle();
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

void release_idle_memory() {
  request_pool.release_idle();
  weight_pool.release_idle();
}

}  // namespace opweld
