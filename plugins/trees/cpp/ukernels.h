// The SIMD microkernels, compiled once for each instruction set.
#pragma once

#include "tile.h"

namespace trees {

constexpr int64_t kMaxVectorBytes = 64;
constexpr int64_t kRowAlignment = 4;
constexpr int kMaxPermutedLeaves = 256;

// True for the rows whose byte in `plane`, plus `shift`, exceeds `bound` as an int8.
struct ByteTest {
  uint32_t plane;
  uint8_t shift;
  int8_t bound;
};

// slots[result] = test ? slots[high] + low_leaf_count : slots[low]. A slot holds each row's leaf index
// within a subtree. Slot 0 is all zeros, and represents a leaf.
struct Blend {
  ByteTest test;
  uint8_t low, high, result, low_leaf_count;
};

// Planes and slots are kTileRows bytes each. `rows` is rounded up to whole vectors.
struct Ukernels {
  int width;
  void (*apply_blends)(const Blend* blends, int64_t count, const uint8_t* planes, uint8_t* slots, int64_t rows);
  // result = whether an odd number of the tests are true, as 0 or 1
  void (*compute_parity)(const ByteTest* tests, int64_t count, const uint8_t* planes, uint8_t* result, int64_t rows);
  // sums[row] += values[leaves[row]]. At least kMaxPermutedLeaves values must be readable.
  void (*accumulate_f64)(const float* values, int leaf_count, const uint8_t* leaves, double* sums, int64_t rows);
  void (*accumulate_f32)(const float* values, int leaf_count, const uint8_t* leaves, float* sums, int64_t rows);
  // sums[cursor.row, :] += table[cursor.node_index, :], for a `width` that is a multiple of kRowAlignment
  void (*add_rows)(const float* table, int64_t width, const Cursor* cursors, int64_t count, double* sums);
};

extern const Ukernels baseline_ukernels, avx2_ukernels, avx512_ukernels;

}  // namespace trees
