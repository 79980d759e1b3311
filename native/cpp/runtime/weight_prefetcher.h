// Memory bandwidth is unused between steps, so idle workers load the start of the next step's weights into cache.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace opweld {

// For a kernel that streams packed weights. These are contiguous groups with equal panel counts, and each thread
// starts on its own partition of every group.
class WeightPrefetcher {
 public:
  template <class Predicate>
  void prefetch_partition(int thread_index, int thread_count, const Predicate& should_continue) const {
    constexpr int64_t kMaxBytes = 128 << 10, kBurstBytes = 512, kCacheLineBytes = 64;
    const int64_t group_count = group_count_.load(std::memory_order_relaxed);
    const int64_t panel_count = panel_addresses_.size() / group_count;
    const int64_t first_panel = panel_count * thread_index / thread_count;
    for (int64_t offset = 0; panel_count && offset < kMaxBytes / group_count && should_continue();
         offset += kBurstBytes)
      for (int64_t group = 0; group < group_count; ++group) {
        const char* const panel = panel_addresses_[group * panel_count + first_panel];
        if (offset + kBurstBytes > panel_addresses_.back() - panel) return;
        // Real loads, because the CPU drops prefetch instructions when many are pending.
        const volatile char* const burst = panel + offset;
        for (int64_t line = 0; line < kBurstBytes; line += kCacheLineBytes) static_cast<void>(+burst[line]);
      }
  }

 protected:
  // The next call probably reads as many groups as the last one did.
  void set_group_count(int64_t count) const {
    if (group_count_.load(std::memory_order_relaxed) != count) group_count_.store(count, std::memory_order_relaxed);
  }

  std::vector<const char*> panel_addresses_;

 private:
  mutable std::atomic<int64_t> group_count_ = 1;
};

}  // namespace opweld
