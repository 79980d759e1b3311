// Decides how every kernel's work is divided among threads: the thread count, and the tiles.
//
// One unit of work is about one element read and written, or 16 multiply-adds of a GEMM.
#pragma once

#include <cstdint>

namespace opweld {

// One axis of a loop nest.
struct TiledAxis {
  int64_t size = 1;            // in indivisible items, such as register tiles or panels
  double tile_overhead = 0;    // what each tile repeats, in items: a halo, or the packing of the other axis's operand
  int64_t min_tile_count = 1;  // for example, so that a tile fits in cache
};

struct Partition {
  int64_t row_tile_count, column_tile_count;
};

// In proportion to `work`, and at most `max_thread_count`.
int choose_thread_count(int64_t work, int max_thread_count);
// The same for the threads that the current step may use: 1 outside a request, and inside a parallel loop.
int choose_thread_count(int64_t work);

// Tiles `batch_count` independent grids of rows by columns so that the last of `thread_count` threads finishes
// earliest. Tiles are the nearly equal parts of Range::part, so no size needs to be divisible by another.
Partition choose_partition(int thread_count, int64_t batch_count, TiledAxis rows, TiledAxis columns);

// The same for one axis.
int64_t choose_tile_count(int thread_count, int64_t batch_count, TiledAxis axis);

// The cost that choose_partition minimizes, in items of rows by columns.
double estimate_makespan(int thread_count, int64_t batch_count, TiledAxis rows, TiledAxis columns, Partition partition);

}  // namespace opweld
