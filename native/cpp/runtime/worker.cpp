#include "runtime/worker.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "runtime/openmp.h"
#include "runtime/thread_pool.h"

namespace opweld {
namespace {

using Clock = std::chrono::steady_clock;

// Longer than a serial step, and than the Python code between two requests of a decoding loop.
constexpr std::chrono::microseconds kSpinTimeout(2000);
// After this, a spinning thread yields between polls, so that it delays no thread that waits for its core.
constexpr std::chrono::microseconds kYieldDelay(30);
constexpr int kPollsPerClockRead = 16;
constexpr int kClosureBytes = 1024;

void pause_cpu() {
#if defined(OPWELD_X86)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns whether is_done() became true before the timeout, and while should_continue() was true.
template <class IsDone, class ShouldContinue>
bool spin_until(const IsDone& is_done, const ShouldContinue& should_continue) {
  if (is_done()) return true;
  const auto start = Clock::now();
  while (is_spinning_allowed() && should_continue()) {
    for (int poll = 0; poll < kPollsPerClockRead; ++poll) {
      if (is_done()) return true;
      pause_cpu();
    }
    const auto elapsed = Clock::now() - start;
    if (elapsed > kSpinTimeout) break;
    if (elapsed > kYieldDelay) sched_yield();
  }
  return is_done();
}

// Linux often wakes a thread on the CPU of the thread that woke it, where the two would take turns.
void migrate_from_cpu(int cpu) {
  cpu_set_t allowed;
  if (sched_getcpu() != cpu || sched_getaffinity(0, sizeof allowed, &allowed) || CPU_COUNT(&allowed) < 2) return;
  cpu_set_t others = allowed;
  CPU_CLR(cpu, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0) sched_setaffinity(0, sizeof allowed, &allowed);
}

}  // namespace

void Worker::assign_job(const Job& job, int caller_cpu) {
  job_ = job;
  caller_cpu_.store(caller_cpu, std::memory_order_relaxed);
  should_spin_.store(true, std::memory_order_relaxed);
  set_state(kAssigned);
}

bool Worker::try_revoke_job() {
  uint32_t expected = kAssigned;
  return state_ == kAssigned && state_.compare_exchange_strong(expected, kIdle);
}

void Worker::wait_until_idle() {
  if (spin_until([&] { return state_ == kIdle; }, [] { return true; })) return;
  while (state_ != kIdle) sleep_while(kRunning);
}

void Worker::cancel_prefetch() {
  Prefetch expected = Prefetch::running;
  if (!prefetch_.compare_exchange_strong(expected, Prefetch::cancelled)) return;
  while (prefetch_ != Prefetch::none) sched_yield();
}

void Worker::set_affinity(const std::vector<int>& cpus) {
  cpu_set_t mask;
  CPU_ZERO(&mask);
  for (int cpu : cpus) CPU_SET(cpu, &mask);
  pthread_setaffinity_np(thread_.native_handle(), sizeof mask, &mask);
}

void Worker::run_jobs() {
  pthread_setname_np(pthread_self(), "opweld-worker");
  const OpenMpThreadCount openmp_thread_count(1);  // for oneDNN primitives inside a parallel loop
  while (true) {
    if (!spin_until([&] { return state_ == kAssigned; }, [&] { return should_spin_.load(); })) {
      sleep_while(kIdle);
      if (is_spinning_allowed()) migrate_from_cpu(caller_cpu_);
    }
    if (uint32_t expected = kAssigned; !state_.compare_exchange_strong(expected, kRunning)) continue;
    const Job job = job_;
    // The closure lies above the callback on the caller's stack. Without this, each of its lines is a serial miss.
    for (int offset = 0; offset < kClosureBytes; offset += 64)
      __builtin_prefetch(reinterpret_cast<const char*>(job.body) + offset);
    (*job.body)(job.thread_index);
    const bool should_prefetch = job.next_weights && is_spinning_allowed();
    if (should_prefetch) prefetch_.store(Prefetch::running, std::memory_order_relaxed);
    set_state(kIdle);
    if (!should_prefetch) continue;
    job.next_weights->prefetch_partition(job.thread_index, job.thread_count,
                                         [&] { return state_ == kIdle && prefetch_ == Prefetch::running; });
    prefetch_.store(Prefetch::none, std::memory_order_release);
  }
}

void Worker::set_state(State state) {
  state_ = state;
  if (sleeper_count_ > 0) syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

void Worker::sleep_while(State state) {
  ++sleeper_count_;
  syscall(SYS_futex, &state_, FUTEX_WAIT_PRIVATE, state, nullptr, nullptr, 0);
  --sleeper_count_;
}

}  // namespace opweld
