#include "runtime/batcher.h"

#include <future>

#include "runtime/parallel.h"
#include "runtime/request.h"
#include "runtime/row_merging.h"

namespace opweld {
namespace {

using Mode = BatchingTraits::Mode;

// Smaller weights stay in cache, so sharing them gains less than a thread switch costs.
constexpr int64_t kMinPlanWeightBytes = 1 << 20, kMinStepWeightBytes = 32 << 10;
// With more rows, a GEMM is bound by arithmetic and no longer by reading its weights.
constexpr int64_t kMaxRequestRows = 64;
// Bound the memory of a batch, and the latency that its members add to each other.
constexpr int64_t kMaxBatchRows = 256;
constexpr size_t kMaxBatchSize = 32;
// A batch takes new members until it has read this fraction of the plan's weights, which they then read again.
constexpr int64_t kAdmissionDivisor = 4;
// A request is long if its own steps cost more than reading the plan's weights. This is the floor of that limit.
constexpr int64_t kMinWorkLimit = 1 << 21;

int64_t compute_work_limit(int64_t plan_weight_bytes) { return std::max(kMinWorkLimit, plan_weight_bytes / 2); }

bool is_row_wise(const Plan::Step& step) {
  return step.batching.mode == Mode::row_wise && step.batching.weight_bytes >= kMinStepWeightBytes;
}

int64_t count_step_rows(Execution& execution) {
  return count_rows(execution.step_call(), execution.step().batching.row_axis_count);
}

bool can_merge_step(Execution& execution) {
  if (!is_row_wise(execution.step())) return false;
  const int64_t row_count = count_step_rows(execution);
  return row_count > 0 && row_count <= kMaxRequestRows;
}

}  // namespace

struct Batcher::Member {
  Execution& execution;
  const volatile char* stop_flag;
  int64_t row_count;        // at its first row-wise step
  int64_t progress = 0;     // the row-wise steps that it has passed
  int64_t own_work = 0;     // of its other steps
  bool has_merged = false;  // with another member
  bool is_leaving = false;
  std::exception_ptr error = nullptr;
  std::promise<Batch> turn = {};

  // Its thread may then destroy the member, so the promise is moved out first.
  void resume_thread(Batch batch) { std::promise<Batch>(std::move(turn)).set_value(std::move(batch)); }
};

void Batcher::run_execution(Execution& execution) {
  if (weight_bytes_ >= kMinPlanWeightBytes) {
    Request& request = *Request::get_current();
    const auto is_short = [&] { return request.total_work() <= compute_work_limit(weight_bytes_); };
    while (!execution.is_finished() && is_short() && !can_merge_step(execution)) execution.run_step();
    const bool joins = !execution.is_finished() && is_short();
    if (was_last_request_short_ != joins) was_last_request_short_ = joins;
    if (joins) {
      Member member{execution, request.stop_flag(), count_step_rows(execution)};
      if (Batch batch = wait_for_turn(member); !batch.members.empty()) lead_batch(std::move(batch), member);
      request.set_stop_flag(member.stop_flag);
      if (member.has_merged) ++merged_request_count_;
      if (member.error) std::rethrow_exception(member.error);
    }
  }
  execution.run_to_end();
}

Batcher::Batch Batcher::wait_for_turn(Member& member) {
  Batch batch{{&member}};
  batch.members.reserve(kMaxBatchSize);
  std::future<Batch> turn = member.turn.get_future();
  {
    const std::lock_guard lock(mutex_);
    // A child process inherits none of the threads that were queued or running.
    if (std::exchange(fork_generation_, get_fork_generation()) != get_fork_generation()) {
      queue_.clear();
      batch_count_ = 0;
      member_count_ = 0;
    }
    if (batch_count_ < get_core_count()) {
      ++batch_count_;
      ++member_count_;
      return batch;
    }
    queue_.push_back(&member);
    ++member_count_;
  }
  const Request::Suspension suspension;
  return turn.get();
}

void Batcher::lead_batch(Batch batch, Member& leader) {
  while (!leader.is_leaving) {
    if (batch.streamed_bytes <= weight_bytes_ / kAdmissionDivisor) admit_queued_members(batch);
    try {
      run_round(batch);
    } catch (...) {  // out of memory: a member may be in the middle of a step
      for (Member* member : batch.members) {
        member->error = std::make_exception_ptr(Error("out of memory while batching requests"));
        member->is_leaving = true;
      }
    }
    const auto first_leaving = std::stable_partition(batch.members.begin(), batch.members.end(),
                                                     [](const Member* member) { return !member->is_leaving; });
    if (first_leaving == batch.members.end()) continue;
    {
      const std::lock_guard lock(mutex_);
      member_count_ -= batch.members.end() - first_leaving;
    }
    for (auto member = first_leaving; member != batch.members.end(); ++member)
      if (*member != &leader) (*member)->resume_thread({});
    batch.members.erase(first_leaving, batch.members.end());
  }
  transfer_leadership(std::move(batch));
}

void Batcher::admit_queued_members(Batch& batch) {
  const std::lock_guard lock(mutex_);
  // Batches of equal size keep all cores equally efficient.
  const size_t max_size = std::min<size_t>(divide_up(member_count_, get_core_count()), kMaxBatchSize);
  int64_t row_count = 0;
  for (const Member* member : batch.members) row_count += member->row_count;
  while (!queue_.empty() && batch.members.size() < max_size && row_count + queue_.front()->row_count <= kMaxBatchRows) {
    row_count += queue_.front()->row_count;
    batch.members.push_back(queue_.front());
    queue_.pop_front();
  }
}

// Runs one row-wise step, and the steps up to the next one. The members that are furthest behind go first.
void Batcher::run_round(Batch& batch) {
  const auto is_behind = [](const Member* a, const Member* b) { return a->progress < b->progress; };
  Member& last = **std::min_element(batch.members.begin(), batch.members.end(), is_behind);
  const Plan::Step& step = last.execution.step();
  batch.streamed_bytes += step.batching.weight_bytes;
  std::vector<Member*> group;
  for (Member* member : batch.members)
    if (&member->execution.step() == &step) group.push_back(member);
  const bool has_outputs = group.size() > 1 && try_merge_step(group);
  Request& request = *Request::get_current();
  const int session_thread_count = request.session_thread_count();
  if (group.size() == 1) {
    request.set_stop_flag(last.stop_flag);
    return advance_member(last, false);
  }
  // Each task locks for itself, so that a step may wait for the GIL on any thread.
  const ForkUnlock fork_unlock;
  parallel_tasks(group.size(), INT64_MAX, [&](int64_t index, int) {
    const Request member_request(session_thread_count, group[index]->stop_flag);
    advance_member(*group[index], has_outputs);
  });
}

// On failure each member runs the step alone, so that only the member that caused the error gets it.
bool Batcher::try_merge_step(const std::vector<Member*>& group) {
  const Plan::Step& step = group[0]->execution.step();
  try {
    std::vector<Call*> calls;
    for (Member* member : group) calls.push_back(&member->execution.step_call());
    Request::get_current()->update_thread_count();
    Request::get_current()->set_next_weights(step.next_weights);
    run_merged_rows(*step.kernel, step.batching.row_axis_count, calls);
  } catch (const std::exception&) {
    return false;
  }
  for (Member* member : group) member->has_merged = true;
  return true;
}

void Batcher::advance_member(Member& member, bool has_outputs) const {
  Execution& execution = member.execution;
  const Request& request = *Request::get_current();
  const int64_t work_limit = compute_work_limit(weight_bytes_);
  try {
    if (has_outputs) Request::run_checkpoint();
    has_outputs ? execution.complete_step() : execution.run_step();
    ++member.progress;
    while (!execution.is_finished() && member.own_work <= work_limit) {
      if (can_merge_step(execution)) return;
      if (is_row_wise(execution.step()) && count_step_rows(execution) > kMaxRequestRows) break;
      if (execution.step().batching.mode == Mode::isolated || execution.count_input_elements() > work_limit / 4) break;
      const int64_t previous_work = request.total_work();
      execution.run_step();
      member.own_work += request.total_work() - previous_work;
    }
  } catch (...) {
    member.error = std::current_exception();
  }
  member.is_leaving = true;
}

void Batcher::transfer_leadership(Batch batch) {
  if (batch.members.empty()) {
    const std::lock_guard lock(mutex_);
    if (queue_.empty()) {
      --batch_count_;
      return;
    }
    batch.members.push_back(queue_.front());  // within the reserved capacity
    batch.streamed_bytes = 0;
    queue_.pop_front();
  }
  Member* const leader = batch.members.front();
  leader->resume_thread(std::move(batch));
}

}  // namespace opweld
