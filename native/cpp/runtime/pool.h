// A pool of large blocks, cached between uses to avoid page faults.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <mutex>
#include <set>
#include <vector>

namespace opweld {

// A best-fit allocator that coalesces adjacent free ranges. Requests of any shape then reuse the same few pages, which
// are in cache; size classes would touch new pages for each new shape.
//
// Pages that are idle for idle_timeout_ ticks are released to the system. Both requests and a timer advance the clock,
// so a usage spike is released under any load. If released pages are needed again, the timeout increases.
class Pool {
 public:
  // Returns null if the system refuses more memory.
  char* allocate_block(size_t bytes);
  // The pages of a block that `is_prefaulted` for a future request stay resident for kMaxIdleTimeout more ticks.
  void free_block(char* block, size_t bytes, bool is_prefaulted = false);

  size_t used() const { return used_; }
  size_t resident() const { return resident_; }

  void advance_clock();
  void release_idle();
  // Also returns the idle pages' address space, which counts against RLIMIT_AS and RLIMIT_DATA.
  void unmap_idle();
  void allow_huge_pages();

  void lock_for_fork() { mutex_.lock(); }
  void unlock_after_fork(bool in_child);

 private:
  static constexpr size_t kPageBytes = size_t{2} << 20;  // a huge page
  static constexpr size_t kRetainedIdleBytes = size_t{64} << 20;
  static constexpr int64_t kMinIdleTimeout = 10, kMaxIdleTimeout = 640, kNotResident = -1;

  struct Chunk {
    size_t size;
    std::map<char*, size_t> free_ranges;
    std::vector<int64_t> last_use;  // per page: a tick, or kNotResident
  };
  using Chunks = std::map<char*, Chunk>;

  bool add_chunk(size_t bytes);
  Chunks::iterator find_chunk(char* block) { return std::prev(chunks_.upper_bound(block)); }
  void add_free_range(Chunk& chunk, char* start, size_t size);
  void remove_free_range(Chunk& chunk, char* start, size_t size);
  void record_use(Chunks::iterator chunk, char* block, size_t bytes, int64_t tick);
  bool release_pages(int64_t min_idle_ticks, size_t retained_bytes);
  bool release_expired_pages();
  void start_timer();
  bool has_idle_bytes_above(size_t retained_bytes = kRetainedIdleBytes) const {
    return resident_ > used_ + retained_bytes;
  }

  std::mutex mutex_;
  Chunks chunks_;
  std::set<std::pair<size_t, char*>> free_ranges_by_size_;
  std::atomic<size_t> used_ = 0, resident_ = 0;
  int64_t now_ = 0, idle_timeout_ = kMinIdleTimeout;
  bool has_expired_pages_ = false, is_timer_running_ = false;
};

}  // namespace opweld
