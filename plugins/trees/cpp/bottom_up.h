// Evaluates every node of a tree for a whole tile, bottom-up, with one byte per row. For large batches that is faster
// than traversal. A byte indexes 256 leaves, so a larger tree is truncated, and traversal continues below its top.
//
// Each feature is first replaced by its rank among the ensemble's thresholds. A plane holds 254 ranks as bytes, with
// 255 for NaN, so a feature with more thresholds has several planes.
#pragma once

#include <optional>

#include "forest.h"
#include "traversal.h"
#include "ukernels.h"

namespace trees {

template <class Real>
class BottomUpEvaluator {
 public:
  // Returns nullopt if category sets are too large or subtrees are shared too often. `traversal` and `leaves` must
  // outlive the result.
  static std::optional<BottomUpEvaluator> try_build(const Forest<Real>& forest, const Traversal<Real>& traversal,
                                                    const Leaves& leaves);

  double estimate_cycles(int64_t rows, const Ukernels& ukernels) const;
  int64_t scratch_bytes() const { return (plane_count_ + slot_count_) * kTileRows; }
  // Whether each tree is untruncated and adds to one target. run_tile then requires target-major sums.
  bool is_target_major() const { return !values_.empty(); }
  void run_tile(Tile<Real> tile, const Ukernels& ukernels, uint8_t* scratch, Sums sums) const;

 private:
  using Key = typename Keys<Real>::Key;
  class Builder;

  struct Feature {
    uint32_t index, first_plane, plane_count;
    int levels;
    std::vector<Key> heap;  // the thresholds in Eytzinger layout, with the root at index 1
  };

  // A tree's end offsets in the lists below.
  struct Tree {
    size_t sets, blends, leaves;
    uint32_t target;
    int remaining_steps;  // the expected traversal depth; 0 if the tree is untruncated
  };

  BottomUpEvaluator(const Traversal<Real>& traversal, const Leaves& leaves) : traversal_(traversal), leaves_(leaves) {}
  void collect_leaf_values();
  void compute_ranks(Tile<Real> tile, uint8_t* planes) const;

  const Traversal<Real>& traversal_;
  const Leaves& leaves_;
  std::vector<Feature> features_;
  std::vector<Tree> trees_;
  std::vector<ByteTest> set_tests_;
  std::vector<size_t> set_ends_;  // a tree's sets are evaluated first, into planes after the feature planes
  std::vector<Blend> blends_;
  std::vector<uint32_t> leaf_payloads_;  // for a truncated tree, traversal node indices
  std::vector<float> values_;            // of the leaves, if each tree adds to one target
  int64_t feature_planes_ = 0, plane_count_ = 0, slot_count_ = 2, search_steps_ = 0;
  double traversal_cycles_ = 0;
};

}  // namespace trees
