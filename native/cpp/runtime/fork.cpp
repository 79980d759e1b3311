#include "runtime/fork.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <thread>

namespace opweld {
namespace {

// Counters and polling, because a child cannot use a mutex or condition variable on which other threads were waiting.
std::atomic<int> lock_count = 0, pending_fork_count = 0, fork_generation = 0;
thread_local bool is_locked = false;

void wait_until_zero(const std::atomic<int>& count) {
  while (count > 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
}

void prepare_fork() {
  ++pending_fork_count;
  wait_until_zero(lock_count);
}

void reset_in_child() {
  lock_count = 0;
  pending_fork_count = 0;
  ++fork_generation;
}

void acquire_lock() {
  // Registered after the handlers of static objects, so that it runs before them: steps need the mutexes they take.
  [[maybe_unused]] static const int handlers =
      pthread_atfork(prepare_fork, [] { --pending_fork_count; }, reset_in_child);
  for (++lock_count; pending_fork_count > 0; ++lock_count) {
    --lock_count;
    wait_until_zero(pending_fork_count);
  }
  is_locked = true;
}

void release_lock() {
  is_locked = false;
  --lock_count;
}

}  // namespace

ForkLock::ForkLock() { acquire_lock(); }
ForkLock::~ForkLock() { release_lock(); }

ForkUnlock::ForkUnlock() : was_locked_(is_locked) {
  if (was_locked_) release_lock();
}
ForkUnlock::~ForkUnlock() {
  if (was_locked_) acquire_lock();
}

void yield_to_fork() {
  if (pending_fork_count.load(std::memory_order_relaxed) > 0) ForkUnlock();
}

int get_fork_generation() { return fork_generation; }

}  // namespace opweld
