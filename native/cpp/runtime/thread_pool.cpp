#include "runtime/thread_pool.h"

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <mutex>
#include <system_error>

#include "runtime/openmp.h"
#include "runtime/worker.h"

namespace opweld {
namespace {

using Clock = std::chrono::steady_clock;

// After the system has refused a thread, it will probably refuse the next one too.
constexpr std::chrono::milliseconds kSpawnBackoff(100);

struct ThreadPool {
  struct Entry {
    Worker* worker;  // never destroyed: its thread runs until the process exits
    bool is_leased;
    std::vector<int> cpus;  // empty while the worker has the affinity that it inherited
  };

  std::mutex mutex;
  ThreadPoolConfig config;
  std::vector<Entry> entries;
  Clock::time_point next_spawn_time;
};

ThreadPool& pool = *new ThreadPool;
std::atomic<int> core_count = 1;
std::atomic<bool> allows_spinning = true;

// A child process inherits no worker thread.
const int fork_handlers = pthread_atfork([] { pool.mutex.lock(); }, [] { pool.mutex.unlock(); },
                                         [] {
                                           pool.entries.clear();
                                           pool.mutex.unlock();
                                         });

// Returns the CPUs for the workers of a session, or an empty list on a machine with one NUMA node.
std::vector<int> choose_worker_cpus(int session_thread_count) {
  std::vector<int> all_cpus;
  const int caller_cpu = sched_getcpu();
  for (const NumaNode& node : pool.config.nodes) {
    const bool is_local = std::count(node.cpus.begin(), node.cpus.end(), caller_cpu);
    if (is_local && session_thread_count <= node.core_count) return node.cpus;
    all_cpus.insert(all_cpus.end(), node.cpus.begin(), node.cpus.end());
  }
  return all_cpus;
}

// Spawns all or none: if only some fit, their stacks would exhaust the address space that the request needs.
bool start_workers(int worker_count) {
  if (Clock::now() < pool.next_spawn_time) return false;
  try {
    pool.entries.reserve(pool.entries.size() + worker_count);
    if (can_create_threads(worker_count)) {
      for (int index = 0; index < worker_count; ++index) pool.entries.push_back({new Worker, false, {}});
      return true;
    }
  } catch (const std::system_error&) {
    // Another thread has taken the resources since the probe.
  }
  pool.next_spawn_time = Clock::now() + kSpawnBackoff;
  return false;
}

}  // namespace

void configure_thread_pool(ThreadPoolConfig config) {
  const std::lock_guard lock(pool.mutex);
  core_count = config.core_count;
  allows_spinning = config.allows_spinning;
  pool.config = std::move(config);
}

int get_core_count() { return core_count.load(std::memory_order_relaxed); }

bool is_spinning_allowed() { return allows_spinning.load(std::memory_order_relaxed); }

bool can_create_threads(int thread_count) {
  std::vector<std::thread> threads;
  std::vector<pid_t> thread_ids(thread_count);
  threads.reserve(thread_count);
  std::mutex start_mutex;
  try {
    const std::lock_guard lock(start_mutex);
    for (pid_t& thread_id : thread_ids)
      threads.emplace_back([&] {
        thread_id = syscall(SYS_gettid);
        const std::lock_guard start_lock(start_mutex);
      });
  } catch (const std::system_error&) {
    // `threads` is shorter than `thread_ids`.
  }
  for (size_t index = 0; index < threads.size(); ++index) {
    threads[index].join();
    // Linux counts a thread against its limits until shortly after the join. Signal 0 only tests for existence.
    while (syscall(SYS_tgkill, getpid(), thread_ids[index], 0) == 0) std::this_thread::yield();
  }
  return threads.size() == thread_ids.size();
}

void WorkerLease::grow_to(int worker_count) {
  if (size() >= worker_count) return;
  workers_.reserve(worker_count);
  const std::lock_guard lock(pool.mutex);
  const std::vector<int> node_cpus = choose_worker_cpus(session_thread_count_);
  const auto& places = get_openmp_places();
  const size_t max_pool_size = std::max(pool.config.core_count, session_thread_count_) - 1;
  for (size_t index = 0; index < max_pool_size && size() < worker_count; ++index) {
    if (index == pool.entries.size() && !start_workers(std::min<int>(session_thread_count_ - 1, max_pool_size - index)))
      return;
    ThreadPool::Entry& entry = pool.entries[index];
    if (entry.is_leased) continue;
    // With OMP_PROC_BIND, OpenMP has bound the main thread to the first place.
    const std::vector<int>& cpus = places.empty() ? node_cpus : places[(index + 1) % places.size()];
    if (!cpus.empty() && cpus != entry.cpus) entry.worker->set_affinity(entry.cpus = cpus);
    entry.is_leased = true;
    workers_.push_back(entry.worker);
  }
}

void WorkerLease::shrink_to(int worker_count, bool keeps_spinning) {
  if (size() <= worker_count) return;
  const auto first_released = workers_.begin() + worker_count;
  std::for_each(first_released, workers_.end(), [=](Worker* worker) {
    worker->cancel_prefetch();
    if (!keeps_spinning) worker->park();
  });
  const std::lock_guard lock(pool.mutex);
  for (ThreadPool::Entry& entry : pool.entries)
    if (std::find(first_released, workers_.end(), entry.worker) != workers_.end()) entry.is_leased = false;
  workers_.resize(worker_count);
}

void WorkerLease::park_workers() {
  for (Worker* worker : workers_) worker->park();
}

void WorkerLease::run_parallel(int thread_count, Callback<int> body, const WeightPrefetcher* next_weights) {
  const int worker_count = std::min(size(), thread_count - 1);
  const int caller_cpu = sched_getcpu();
  for (int index = 0; index < worker_count; ++index)
    workers_[index]->assign_job({&body, index + 1, thread_count, next_weights}, caller_cpu);
  body(0);
  for (int thread_index = worker_count + 1; thread_index < thread_count; ++thread_index) body(thread_index);
  for (int index = 0; index < worker_count; ++index)
    if (workers_[index]->try_revoke_job()) body(index + 1);
  for (int index = 0; index < worker_count; ++index) workers_[index]->wait_until_idle();
}

}  // namespace opweld
