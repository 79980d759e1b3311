#include "runtime/partitioner.h"

#include <algorithm>

#include "runtime/dims.h"
#include "runtime/parallel.h"
#include "runtime/request.h"

namespace opweld {
namespace {

// If the caller offloads less, the synchronization costs more than the other threads gain.
constexpr int64_t kMinOffloadedWork = 16384;
// Threads are dispatched concurrently, so each needs less work than that.
constexpr int64_t kMinWorkPerThread = 4096;
// More tiles must gain at least this factor, because the overheads are estimates.
constexpr double kMinGain = 1.02;

int64_t clamp_tile_count(int64_t tile_count, const TiledAxis& axis) {
  return std::max<int64_t>(std::min(std::max(tile_count, axis.min_tile_count), axis.size), 1);
}

}  // namespace

int choose_thread_count(int64_t work, int max_thread_count) {
  const int thread_count = std::clamp<int64_t>(work / kMinWorkPerThread, 1, max_thread_count);
  return work - work / thread_count < kMinOffloadedWork ? 1 : thread_count;
}

int choose_thread_count(int64_t work) {
  if (work < kMinOffloadedWork || is_in_parallel_loop()) return 1;
  const Request* const request = Request::get_current();
  return request ? choose_thread_count(work, request->thread_count()) : 1;
}

double estimate_makespan(int thread_count, int64_t batch_count, TiledAxis rows, TiledAxis columns,
                         Partition partition) {
  const auto [row_tile_count, column_tile_count] = partition;
  const int64_t tiles_per_thread = divide_up(batch_count * row_tile_count * column_tile_count, thread_count);
  const double mean_cost = (double(rows.size) / row_tile_count + rows.tile_overhead) *
                           (double(columns.size) / column_tile_count + columns.tile_overhead);
  const double max_cost = (divide_up(rows.size, row_tile_count) + rows.tile_overhead) *
                          (divide_up(columns.size, column_tile_count) + columns.tile_overhead);
  // Work stealing evens out all of a thread's tiles but one.
  return (tiles_per_thread - 1) * mean_cost + max_cost;
}

Partition choose_partition(int thread_count, int64_t batch_count, TiledAxis rows, TiledAxis columns) {
  Partition best{clamp_tile_count(1, rows), clamp_tile_count(1, columns)};
  if (thread_count == 1 || batch_count == 0) return best;
  // This search is serial time in every step, so it enumerates the shorter axis, and stops at a lower bound.
  if (rows.size > columns.size) {
    const Partition transposed = choose_partition(thread_count, batch_count, columns, rows);
    return {transposed.column_tile_count, transposed.row_tile_count};
  }
  double best_makespan = estimate_makespan(thread_count, batch_count, rows, columns, best);
  const double scale = kMinGain * batch_count / thread_count;
  const auto can_improve = [&](int64_t row_tile_count, int64_t column_tile_count) {
    return scale * (rows.size + row_tile_count * rows.tile_overhead) *
               (columns.size + column_tile_count * columns.tile_overhead) <
           best_makespan;
  };
  const int64_t min_row_tile_count = best.row_tile_count, min_column_tile_count = best.column_tile_count;
  const int64_t max_row_tile_count = clamp_tile_count(min_row_tile_count + 2 * thread_count, rows);
  for (int64_t row_tile_count = min_row_tile_count;
       row_tile_count <= max_row_tile_count && can_improve(row_tile_count, min_column_tile_count); ++row_tile_count) {
    const int64_t outer_count = batch_count * row_tile_count;
    const int64_t min_rounds = divide_up(outer_count * min_column_tile_count, thread_count);
    // The candidates are the most column tiles that fit a given number of tiles per thread.
    for (int64_t rounds = min_rounds; rounds < min_rounds + 3; ++rounds) {
      const Partition candidate{row_tile_count, clamp_tile_count(rounds * thread_count / outer_count, columns)};
      if (!can_improve(row_tile_count, candidate.column_tile_count)) break;
      const double makespan = estimate_makespan(thread_count, batch_count, rows, columns, candidate);
      if (makespan * kMinGain < best_makespan) {
        best = candidate;
        best_makespan = makespan;
      }
      if (candidate.column_tile_count >= columns.size) break;
    }
  }
  return best;
}

int64_t choose_tile_count(int thread_count, int64_t batch_count, TiledAxis axis) {
  return choose_partition(thread_count, batch_count, axis, {}).row_tile_count;
}

}  // namespace opweld
