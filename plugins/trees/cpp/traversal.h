// Top-down traversal of many (row, tree) pairs at once, without data-dependent branches. It supports any tree and any
// row count.
#pragma once

#include <algorithm>
#include <cmath>

#include "forest.h"
#include "leaves.h"
#include "tile.h"

namespace trees {

constexpr double kCyclesPerStep = 4, kCyclesPerLeaf = 8;
constexpr size_t kCacheBytes = 256 << 10;

// The expected depth: slightly more than that of a balanced tree.
inline double estimate_depth(float path_count) { return 1.15 * std::min(std::log2(path_count), 24.f); }

template <class Real>
class Traversal {
 public:
  Traversal(const Forest<Real>& forest, const Leaves& leaves);

  int64_t tree_count() const { return tree_count_; }
  double cycles_per_row() const { return cycles_per_row_; }
  bool fits_in_cache() const { return nodes_.size() * sizeof(Node) <= kCacheBytes; }
  // Fills results[tree - first, row] with the leaves reached in the trees [first, last).
  void find_leaves(Tile<Real> tile, int64_t first, int64_t last, Cursor* results) const;
  void run_tile(Tile<Real> tile, const Leaves& leaves, Sums sums) const;

  // The node index of a split's low child. Its high child follows it, and the roots start at 0.
  uint32_t get_child_index(Child split) const { return tree_count_ + 2 * split; }
  // Advances each cursor to a leaf, and writes it to results[output_index]. `steps` is the expected depth.
  template <bool kOneRow = false>
  void advance_to_leaves(Tile<Real> tile, Cursor* active, int64_t count, int steps, Cursor* results) const;

 private:
  using Key = typename Keys<Real>::Key;

  // The next node is `children`, plus 1 if the key is in [first, first + count). The range may wrap around, to
  // include the NaNs. A leaf points to itself, and has its payload in `first`.
  struct Node {
    Key first, count;
    uint32_t feature, children;
  };

  Node build_search_tree(const Key* thresholds, size_t count, uint32_t feature, uint32_t children);
  void find_leaves_in_lockstep(Tile<Real> tile, uint32_t tree, Cursor* results) const;
  template <bool kOneRow>
  void advance_cursors(Tile<Real> tile, Cursor* cursors, int64_t count, int steps) const;

  std::vector<Node> nodes_;  // the roots, then the two children of each split, then the search trees of sets
  int64_t tree_count_;
  int initial_steps_;
  double cycles_per_row_;
};

}  // namespace trees
