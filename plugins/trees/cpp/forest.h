// An ensemble's internal nodes in a canonical form that covers all branch modes.
#pragma once

#include <cstdint>
#include <vector>

#include "keys.h"

namespace trees {

// An internal node's index, or the bitwise complement of a leaf's index.
using Child = int32_t;
inline bool is_leaf(Child child) { return child < 0; }

// Numbered as in ONNX's TreeEnsemble.
enum class Mode : uint8_t { less_equal, less, greater_equal, greater, equal, not_equal, member };

// The internal nodes as the model defines them, with all indices in range. Branches may share a child.
struct Nodes {
  std::vector<Child> roots, if_true, if_false;
  std::vector<uint32_t> features;
  std::vector<uint8_t> modes, missing_is_true;
  std::vector<double> thresholds;
  std::vector<double> members;  // the sets of the Mode::member nodes in order, each terminated by a NaN
};

// A value takes `high` if an odd number of thresholds are <= its key. A comparison has one threshold, and each
// member of a set has two.
struct Split {
  uint32_t feature, first_threshold, threshold_count;
  Child low, high;
  bool missing_is_high;
};

// Appends a threshold. Two equal thresholds cancel.
template <class Key>
void toggle_threshold(std::vector<Key>& thresholds, Key threshold) {
  !thresholds.empty() && thresholds.back() == threshold ? thresholds.pop_back() : thresholds.push_back(threshold);
}

template <class Real>
struct Forest {
  using Key = typename Keys<Real>::Key;

  // Throws std::invalid_argument if the nodes form a cycle.
  explicit Forest(const Nodes& nodes);

  // The number of paths from `child` to a leaf.
  float count_paths(Child child) const { return is_leaf(child) ? 1 : path_counts[child]; }

  std::vector<Child> roots;
  std::vector<Split> splits;    // those without thresholds are unreachable
  std::vector<Key> thresholds;  // ascending within a split, and never 0
  std::vector<float> path_counts;
};

}  // namespace trees
