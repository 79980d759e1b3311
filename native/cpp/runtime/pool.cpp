#include "runtime/pool.h"

#include <malloc.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <chrono>
#include <thread>
#include <utility>

#include "runtime/dims.h"

namespace opweld {
namespace {

constexpr size_t kMinChunkBytes = size_t{64} << 20;
constexpr std::chrono::milliseconds kTickInterval(100);

bool is_limited(int resource) {
  rlimit limit;
  return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
}

}  // namespace

char* Pool::allocate_block(size_t bytes) {
  const std::lock_guard lock(mutex_);
  auto best_fit = free_ranges_by_size_.lower_bound({bytes, nullptr});
  if (best_fit == free_ranges_by_size_.end()) {
    if (!add_chunk(bytes)) return nullptr;
    best_fit = free_ranges_by_size_.lower_bound({bytes, nullptr});
    if (best_fit == free_ranges_by_size_.end()) return nullptr;
  }
  const auto [range_size, block] = *best_fit;
  const auto chunk = find_chunk(block);
  remove_free_range(chunk->second, block, range_size);
  if (range_size > bytes) add_free_range(chunk->second, block + bytes, range_size - bytes);
  used_ += bytes;
  record_use(chunk, block, bytes, now_);
  return block;
}

void Pool::free_block(char* block, size_t bytes, bool is_prefaulted) {
  const std::lock_guard lock(mutex_);
  const auto entry = find_chunk(block);
  record_use(entry, block, bytes, is_prefaulted ? now_ + kMaxIdleTimeout : now_);
  used_ -= bytes;
  Chunk& chunk = entry->second;
  if (const auto next = chunk.free_ranges.find(block + bytes); next != chunk.free_ranges.end()) {
    bytes += next->second;
    remove_free_range(chunk, next->first, next->second);
  }
  if (const auto next = chunk.free_ranges.lower_bound(block); next != chunk.free_ranges.begin())
    if (const auto [start, size] = *std::prev(next); start + size == block) {
      remove_free_range(chunk, start, size);
      block = start;
      bytes += size;
    }
  add_free_range(chunk, block, bytes);
  if (has_idle_bytes_above() && !is_timer_running_) start_timer();
}

void Pool::advance_clock() {
  if (!has_idle_bytes_above()) return;
  const std::lock_guard lock(mutex_);
  release_expired_pages();
}

void Pool::release_idle() {
  const std::lock_guard lock(mutex_);
  release_pages(0, 0);
  idle_timeout_ = kMinIdleTimeout;
  has_expired_pages_ = false;
}

void Pool::unmap_idle() {
  const std::lock_guard lock(mutex_);
  for (auto entry = chunks_.begin(); entry != chunks_.end();) {
    auto& [base, chunk] = *entry;
    const auto get_pages = [base = base](const auto& range) {
      return std::pair<size_t, size_t>(divide_up(range.first - base, kPageBytes),
                                       (range.first - base + range.second) / kPageBytes);
    };
    const auto range = std::find_if(chunk.free_ranges.begin(), chunk.free_ranges.end(), [&](const auto& range) {
      return get_pages(range).first < get_pages(range).second;
    });
    if (range == chunk.free_ranges.end()) {
      ++entry;
      continue;
    }
    // Splits the chunk around the range's whole pages. The upper part becomes the next entry.
    const auto [start, size] = *range;
    const auto [first_page, end_page] = get_pages(*range);
    char *const hole = base + first_page * kPageBytes, *const upper_base = base + end_page * kPageBytes;
    const auto pages = chunk.last_use.begin();
    Chunk* upper = nullptr;
    if (end_page < chunk.last_use.size())
      upper =
          &(chunks_[upper_base] = {chunk.size - end_page * kPageBytes, {}, {pages + end_page, chunk.last_use.end()}});
    remove_free_range(chunk, start, size);
    while (!chunk.free_ranges.empty() && chunk.free_ranges.rbegin()->first > start)
      upper->free_ranges.insert(chunk.free_ranges.extract(std::prev(chunk.free_ranges.end())));
    if (start < hole) add_free_range(chunk, start, hole - start);
    if (start + size > upper_base) add_free_range(*upper, upper_base, start + size - upper_base);
    resident_ -= kPageBytes * (end_page - first_page - std::count(pages + first_page, pages + end_page, kNotResident));
    munmap(hole, upper_base - hole);
    chunk.size = first_page * kPageBytes;
    chunk.last_use.resize(first_page);
    entry = first_page ? std::next(entry) : chunks_.erase(entry);
  }
}

void Pool::allow_huge_pages() {
  const std::lock_guard lock(mutex_);
  for (const auto& [start, chunk] : chunks_) {
    const auto last = chunk.free_ranges.rbegin();
    const bool has_tail = last != chunk.free_ranges.rend() && last->first + last->second == start + chunk.size;
    madvise(start, (chunk.size - (has_tail ? last->second : 0)) / kPageBytes * kPageBytes, MADV_HUGEPAGE);
  }
}

void Pool::unlock_after_fork(bool in_child) {
  if (in_child) is_timer_running_ = false;
  mutex_.unlock();
}

bool Pool::add_chunk(size_t bytes) {
#ifdef __GLIBC__
  // Each further malloc arena, as a worker thread would create, reserves 64 MB of the limited address space.
  if (is_limited(RLIMIT_AS)) mallopt(M_ARENA_MAX, 1);
#endif
  // Spare capacity lets a slightly larger request use this chunk too. Untouched pages are free, except under an rlimit,
  // where they would deny memory to the rest of the process.
  const size_t spare =
      is_limited(RLIMIT_AS) || is_limited(RLIMIT_DATA) ? 0 : std::max(kMinChunkBytes, bytes + bytes / 2);
  for (const size_t capacity : {std::max(spare, bytes), bytes}) {
    const size_t size = round_up(capacity, kPageBytes);
    // This may throw, so it precedes mmap.
    Chunks pending{{nullptr, {size, {}, std::vector(size / kPageBytes, kNotResident)}}};
    void* mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) continue;
    auto entry = pending.extract(nullptr);
    char* const start = entry.key() = static_cast<char*>(mapped);
    add_free_range(chunks_.insert(std::move(entry)).position->second, start, size);
    return true;
  }
  return false;
}

void Pool::add_free_range(Chunk& chunk, char* start, size_t size) {
  try {
    chunk.free_ranges.emplace(start, size);
    free_ranges_by_size_.emplace(size, start);
  } catch (const std::bad_alloc&) {
    // Deleters get here, and must not throw. The range is not reused.
  }
}

void Pool::remove_free_range(Chunk& chunk, char* start, size_t size) {
  chunk.free_ranges.erase(start);
  free_ranges_by_size_.erase({size, start});
}

void Pool::record_use(Chunks::iterator chunk, char* block, size_t bytes, int64_t tick) {
  const size_t offset = block - chunk->first;
  for (size_t page = offset / kPageBytes; page * kPageBytes < offset + bytes; ++page) {
    if (std::exchange(chunk->second.last_use[page], tick) != kNotResident) continue;
    resident_ += kPageBytes;
    if (std::exchange(has_expired_pages_, false)) idle_timeout_ = std::min(4 * idle_timeout_, kMaxIdleTimeout);
  }
}

// Releases the pages that have been idle for `min_idle_ticks`, down to `retained_bytes` idle bytes.
// Returns whether unexpired idle pages remain.
bool Pool::release_pages(int64_t min_idle_ticks, size_t retained_bytes) {
  bool has_unexpired = false;
  // From the largest range down. Allocates nothing, since it runs when memory is exhausted.
  for (auto end = free_ranges_by_size_.end();
       end != free_ranges_by_size_.begin() && std::prev(end)->first >= kPageBytes;) {
    const auto [size, start] = *std::prev(end);
    const auto entry = find_chunk(start);
    auto& [base, chunk] = *entry;
    // From the end, as blocks are allocated from the start.
    for (int64_t page = (start - base + size) / kPageBytes - 1; page >= divide_up(start - base, kPageBytes); --page) {
      int64_t& last_use = chunk.last_use[page];
      if (last_use == kNotResident || !has_idle_bytes_above(retained_bytes)) continue;
      if (min_idle_ticks > 0 && now_ - last_use < min_idle_ticks) {
        has_unexpired = true;
        continue;
      }
      madvise(base + page * kPageBytes, kPageBytes, MADV_DONTNEED);
      last_use = kNotResident;
      resident_ -= kPageBytes;
    }
    const auto is_not_resident = [](int64_t last_use) { return last_use == kNotResident; };
    if (size == chunk.size && std::all_of(chunk.last_use.begin(), chunk.last_use.end(), is_not_resident)) {
      remove_free_range(chunk, start, size);
      munmap(start, size);
      chunks_.erase(entry);
    } else {
      --end;
    }
  }
  return has_unexpired;
}

// Returns whether pages remain that a later tick would release.
bool Pool::release_expired_pages() {
  ++now_;
  const size_t before = resident_;
  const bool has_unexpired = release_pages(idle_timeout_, kRetainedIdleBytes);
  has_expired_pages_ |= resident_ < before;
  return has_unexpired;
}

// The timer thread exits when no idle pages remain to be released.
void Pool::start_timer() {
  try {
    std::thread([this] {
      for (bool has_unexpired = true; has_unexpired;) {
        std::this_thread::sleep_for(kTickInterval);
        const std::lock_guard lock(mutex_);
        has_unexpired = is_timer_running_ = release_expired_pages();
      }
    }).detach();
    is_timer_running_ = true;
  } catch (const std::exception&) {
    // Out of threads or memory: requests still advance the clock.
  }
}

}  // namespace opweld
