#include "runtime/scratch.h"

#include "runtime/dims.h"
#include "runtime/memory.h"

namespace opweld {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr int64_t kArenaFloats = 0;  // lets the sanitizer see each buffer's bounds
#else
constexpr int64_t kArenaFloats = 512 << 10;
#endif

thread_local std::shared_ptr<void> arena;
thread_local int64_t arena_offset = 0;

}  // namespace

Scratch::Scratch(int64_t floats) {
  if (arena_offset + floats >= kArenaFloats) {
    pooled_ = allocate(Dims{floats, sizeof(float)}.product());
    data_ = static_cast<float*>(pooled_.get());
    return;
  }
  if (!arena) arena = allocate(kArenaFloats * sizeof(float), Lifetime::session);
  data_ = static_cast<float*>(arena.get()) + arena_offset;
  arena_offset += arena_floats_ = round_up(floats, 16);
}

Scratch::~Scratch() { arena_offset -= arena_floats_; }

}  // namespace opweld
