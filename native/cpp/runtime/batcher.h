// Lets concurrent requests to one plan share the reading of its weights.
//
// At most one batch runs per core. A short request that finds a free core starts a batch at once; otherwise it waits
// in a queue, from which batches take members. The thread of one member, the leader, advances all members through the
// plan: a row-wise step runs once on their merged rows, and every other step runs per member. A member that fails, is
// terminated or turns out to be long leaves the batch and continues on its own thread.
#pragma once

#include <atomic>
#include <deque>
#include <mutex>

#include "runtime/execution.h"

namespace opweld {

class Batcher {
 public:
  explicit Batcher(const Plan& plan) : weight_bytes_(plan.get_batching_traits().weight_bytes) {}

  // Runs the execution to its end. Must be called in a Request.
  void run_execution(Execution& execution);

  // Whether the latest request was short enough to join a batch.
  bool was_last_request_short() const { return was_last_request_short_; }
  // The number of requests so far that have shared a step with another one.
  int64_t merged_request_count() const { return merged_request_count_; }

 private:
  struct Member;
  struct Batch {
    std::vector<Member*> members;
    int64_t streamed_bytes = 0;  // the weights that its steps have read so far
  };

  // Returns the batch that `member` must lead, or an empty one if it has left another leader's batch.
  Batch wait_for_turn(Member& member);
  void lead_batch(Batch batch, Member& leader);
  void admit_queued_members(Batch& batch);
  void run_round(Batch& batch);
  bool try_merge_step(const std::vector<Member*>& group);
  void advance_member(Member& member, bool has_outputs) const;
  void transfer_leadership(Batch batch);

  const int64_t weight_bytes_;
  std::atomic<bool> was_last_request_short_ = false;
  std::atomic<int64_t> merged_request_count_ = 0;

  std::mutex mutex_;  // locked only under a ForkLock
  std::deque<Member*> queue_;
  int batch_count_ = 0;
  int member_count_ = 0;  // queued or in a batch
  int fork_generation_ = 0;
};

}  // namespace opweld
