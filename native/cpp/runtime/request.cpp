#include "runtime/request.h"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <chrono>

#include "runtime/error.h"
#include "runtime/parallel.h"
#include "runtime/partitioner.h"

namespace opweld {
namespace {

using Clock = std::chrono::steady_clock;

// The work that amortizes waking the workers, and moving a request's data between cores.
constexpr int64_t kMinWorkToWakeWorkers = 1 << 18;
// If a request follows the previous one within kBackToBackInterval, the workers are spinning and less work suffices.
constexpr int64_t kMinWorkForSpinningWorkers = 1 << 16;
constexpr std::chrono::microseconds kBackToBackInterval(50);
// Callers pass INT64_MAX for work that they cannot estimate.
constexpr int64_t kMaxWorkPerLoop = int64_t{1} << 32;

// The sum of the session thread counts of all running requests.
std::atomic<int> total_demand = 0;

thread_local Request* current_request = nullptr;
thread_local int thread_demand = 0;
thread_local Clock::time_point last_parallel_request_end;

const int fork_handlers = pthread_atfork(nullptr, nullptr, [] { total_demand = thread_demand; });

void add_demand(int demand) {
  if (demand == 0) return;
  thread_demand += demand;
  total_demand += demand;
}

}  // namespace

Request::Request(int session_thread_count, const volatile char* stop_flag)
    : outer_(current_request),
      stop_flag_(stop_flag),
      session_thread_count_(std::min(session_thread_count, get_openmp_thread_limit())),
      demand_(outer_ || is_in_parallel_loop() ? 0 : session_thread_count_),
      lease_(session_thread_count_) {
  current_request = this;
  add_demand(demand_);
  update_thread_count();
}

Request::~Request() {
  current_request = outer_;
  if (demand_ == 0) return;
  add_demand(-demand_);
  release_unused_openmp_team();
  if (has_parallel_work_) last_parallel_request_end = Clock::now();
}

Request* Request::get_current() { return current_request; }

void Request::run_checkpoint() {
  Request& request = *current_request;
  check(!request.stop_flag_ || !*request.stop_flag_, "the run options say to terminate");
  yield_to_fork();
  request.update_thread_count();
}

bool Request::is_alone() const { return total_demand.load(std::memory_order_relaxed) <= demand_; }

void Request::update_thread_count() {
  if (demand_ <= 1) return;
  const int demand = total_demand.load(std::memory_order_relaxed);
  // A lone request gets all its threads, even if they exceed the cores.
  thread_count_ = demand <= demand_ ? demand_ : std::clamp(demand_ * get_core_count() / demand, 1, demand_);
  lease_.shrink_to(thread_count_ - 1, false);
}

void Request::add_work(int64_t work) { total_work_ += std::clamp<int64_t>(work, 0, kMaxWorkPerLoop); }

bool Request::should_use_workers(int64_t work) {
  const int64_t work_sum = std::max(total_work_ + std::min(work, kMaxWorkPerLoop), expected_work_);
  if (work_sum < kMinWorkForSpinningWorkers) return false;
  has_parallel_work_ = true;
  return work_sum >= kMinWorkToWakeWorkers || lease_.size() > 0 ||
         (is_spinning_allowed() && Clock::now() - last_parallel_request_end < kBackToBackInterval);
}

void Request::run_parallel(int thread_count, Callback<int> body) {
  if (thread_count_ == demand_ && try_run_on_openmp_team(thread_count, body)) return;
  lease_.grow_to(std::min(thread_count, thread_count_) - 1);
  lease_.run_parallel(thread_count, body, next_weights_);
}

Request::Suspension::Suspension() {
  current_request->lease_.shrink_to(0, false);
  add_demand(-current_request->demand_);
}

Request::Suspension::~Suspension() { add_demand(current_request->demand_); }

OneDnnThreads::OneDnnThreads(int64_t work) : size_(acquire_threads(work)) {}

OneDnnThreads::~OneDnnThreads() {
  if (size_ > 1) record_openmp_activity();
}

// All threads or one: libgomp restarts threads when a team's size changes, and primitives are cached per size.
int OneDnnThreads::acquire_threads(int64_t work) {
  if (!current_request) return 1;
  Request& request = *current_request;
  request.add_work(work);
  if (choose_thread_count(work) == 1 || request.thread_count_ < request.demand_ || !request.should_use_workers(0) ||
      !try_acquire_openmp_team(request.thread_count_))
    return 1;
  request.lease_.park_workers();
  return request.thread_count_;
}

}  // namespace opweld
