#include "runtime/openmp.h"

#include <pthread.h>

#include <atomic>
#include <chrono>
#include <utility>

#include "runtime/subnormals.h"
#include "runtime/thread_pool.h"

// As in the OpenMP specification. Every compiler links libgomp, as oneDNN does, and Clang cannot read its <omp.h>.
extern "C" {
enum omp_proc_bind_t : unsigned { omp_proc_bind_false = 0 };
enum omp_pause_resource_t : unsigned { omp_pause_soft = 1 };

int omp_get_dynamic();
int omp_get_level();
int omp_get_max_active_levels();
int omp_get_max_threads();
int omp_get_num_places();
int omp_get_place_num_procs(int place_index);
void omp_get_place_proc_ids(int place_index, int* cpus);
omp_proc_bind_t omp_get_proc_bind();
int omp_get_thread_limit();
int omp_pause_resource_all(omp_pause_resource_t kind);
void omp_set_dynamic(int is_dynamic);
void omp_set_num_threads(int thread_count);

// What GCC compiles `omp parallel` to, for builds with Clang.
void GOMP_parallel(void (*body)(void*), void* argument, unsigned thread_count, unsigned flags);

// Null unless the runtime is LLVM's or Intel's.
[[gnu::weak]] int kmp_get_blocktime();
}

namespace opweld {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kTeamSpinDuration(5);
// Each calling thread has a team of its own, which only that thread can release.
constexpr int kMaxRetainedTeams = 2;

std::atomic<int> team_count = 0;
std::atomic<bool> has_started_team = false;

struct Team {
  int thread_count = 0;  // 0 without a team
  bool is_used_by_request = false;
  bool is_flushing = false;  // the subnormal mode of its other threads
  Clock::time_point last_activity;

  ~Team() { team_count -= thread_count > 0; }
};
thread_local Team team;
std::atomic<const Team*> last_used_team = nullptr;

void set_team_mode(bool is_flushing) {
  team.is_flushing = is_flushing;
  const SubnormalMode caller_mode(false);  // which new threads inherit
#ifdef _OPENMP
#pragma omp parallel num_threads(team.thread_count)
  set_flushing_subnormals(is_flushing);
#else
  GOMP_parallel([](void* mode) { set_flushing_subnormals(*static_cast<bool*>(mode)); }, &is_flushing, team.thread_count,
                0);
#endif
}

// libgomp ends the calling thread's team. LLVM's runtime makes its threads sleep, and shuts down on a hard pause.
void release_team() {
  omp_pause_resource_all(omp_pause_soft);
  team_count -= std::exchange(team.thread_count, 0) > 0;
  team.is_flushing = false;
}

bool are_teams_disabled = false;

// Intel's runtime hangs or crashes in a child's first parallel region if several of the parent's threads had teams.
void reset_in_child() {
  team_count = 0;
  are_teams_disabled |= kmp_get_blocktime && has_started_team;
}

// With libgomp, a child process would wait for the parent's team forever.
const int fork_handlers = pthread_atfork(release_team, nullptr, reset_in_child);

}  // namespace

OpenMpThreadCount::OpenMpThreadCount(int thread_count)
    : previous_thread_count_(omp_get_max_threads()), previous_is_dynamic_(omp_get_dynamic()) {
  omp_set_num_threads(thread_count);
  omp_set_dynamic(false);
}

OpenMpThreadCount::~OpenMpThreadCount() {
  omp_set_num_threads(previous_thread_count_);
  omp_set_dynamic(previous_is_dynamic_);
}

bool try_acquire_openmp_team(int thread_count) {
  // oneDNN leaves part of its output unwritten if a team is smaller than requested.
  if (are_teams_disabled || omp_get_level() > 0 || omp_get_max_active_levels() < 1) return false;
  // An OpenMP runtime aborts the process if it cannot create a thread.
  if (thread_count > team.thread_count && !can_create_threads(thread_count - 1)) return false;
  const int previous_thread_count = std::exchange(team.thread_count, thread_count);
  team_count += previous_thread_count == 0;
  if (const bool is_flushing = is_flushing_subnormals();
      is_flushing != team.is_flushing || (is_flushing && thread_count > previous_thread_count))
    set_team_mode(is_flushing);
  team.is_used_by_request = true;
  has_started_team = true;
  return true;
}

void release_unused_openmp_team() {
  if (!std::exchange(team.is_used_by_request, false)) return;
  if (team.is_flushing) set_team_mode(false);  // other libraries share the team
  const bool is_consecutive = last_used_team.exchange(&team) == &team;
  if (!is_consecutive || team_count > kMaxRetainedTeams) release_team();
}

void record_openmp_activity() { team.last_activity = Clock::now(); }

bool try_run_on_openmp_team([[maybe_unused]] int thread_count, [[maybe_unused]] Callback<int> body) {
#ifdef _OPENMP
  if (team.thread_count < thread_count || !is_spinning_allowed() ||
      Clock::now() - team.last_activity > kTeamSpinDuration)
    return false;
#pragma omp parallel for num_threads(team.thread_count) schedule(static, 1)
  for (int thread_index = 0; thread_index < thread_count; ++thread_index) body(thread_index);
  return true;
#else
  return false;
#endif
}

const std::vector<std::vector<int>>& get_openmp_places() {
  static const auto places = [] {
    std::vector<std::vector<int>> result(omp_get_proc_bind() == omp_proc_bind_false ? 0 : omp_get_num_places());
    for (size_t index = 0; index < result.size(); ++index) {
      result[index].resize(omp_get_place_num_procs(index));
      omp_get_place_proc_ids(index, result[index].data());
    }
    return result;
  }();
  return places;
}

int get_openmp_thread_limit() { return omp_get_thread_limit(); }

}  // namespace opweld
