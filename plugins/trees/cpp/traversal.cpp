#include "traversal.h"

#include <algorithm>
#include <cmath>

namespace trees {
namespace {

constexpr int kGroupSize = 32;     // interleaved cursors, which hide load latency
constexpr int kStepsPerCheck = 3;  // between two checks for cursors that have reached a leaf
constexpr int kLockstepRows = 8;   // rows whose node pointers fit in registers
constexpr int64_t kMaxCursors = 2 * kTileRows, kMaxPrecomputedKeys = 512;

}  // namespace

template <class Real>
Traversal<Real>::Traversal(const Forest<Real>& forest, const Leaves& leaves)
    : nodes_(forest.roots.size() + 2 * forest.splits.size()), tree_count_(forest.roots.size()) {
  std::vector<Node> tests(forest.splits.size());
  std::vector<Key> thresholds;
  for (size_t index = 0; index < tests.size(); ++index) {
    const Split& split = forest.splits[index];
    thresholds.assign(forest.thresholds.begin() + split.first_threshold,
                      forest.thresholds.begin() + split.first_threshold + split.threshold_count);
    if (thresholds.size() % 2 != split.missing_is_high) toggle_threshold(thresholds, Keys<Real>::kFirstNaN);
    tests[index] = build_search_tree(thresholds.data(), thresholds.size(), split.feature, get_child_index(index));
  }
  uint32_t next_index = 0;
  const auto append_node = [&](Child child) {
    nodes_[next_index] = is_leaf(child) ? Node{leaves.get_payload(~child), 0, 0, next_index} : tests[child];
    ++next_index;
  };
  for (Child root : forest.roots) append_node(root);
  for (const Split& split : forest.splits)
    for (Child child : {split.low, split.high}) append_node(child);

  double steps = 0;
  for (Child root : forest.roots) steps += estimate_depth(forest.count_paths(root));
  initial_steps_ = std::lround(steps / std::max<int64_t>(tree_count_, 1));
  cycles_per_row_ = kCyclesPerStep * steps + kCyclesPerLeaf * tree_count_;
}

// One node tests one key range. More ranges become a binary search tree.
template <class Real>
auto Traversal<Real>::build_search_tree(const Key* thresholds, size_t count, uint32_t feature, uint32_t children)
    -> Node {
  if (count == 0) return {0, 0, feature, children};
  if (count <= 2)
    return {thresholds[0] + Keys<Real>::kKeyBias, (count == 2 ? thresholds[1] : 0) - thresholds[0], feature, children};
  const size_t half = (count + 1) / 4 * 2;
  const Node below = build_search_tree(thresholds, half, feature, children),
             above = build_search_tree(thresholds + half, count - half, feature, children);
  nodes_.insert(nodes_.end(), {below, above});
  return build_search_tree(thresholds + half, 1, feature, nodes_.size() - 2);
}

// With kOneRow, the tile holds that row's keys already.
template <class Real>
template <bool kOneRow>
void Traversal<Real>::advance_cursors(Tile<Real> tile, Cursor* cursors, int64_t count, int steps) const {
  const Node* const nodes = nodes_.data();
  for (Cursor* group = cursors; group < cursors + count; group += kGroupSize) {
    const int64_t size = std::min<int64_t>(kGroupSize, cursors + count - group);
    const Node* current[kGroupSize];
    const Real* rows[kGroupSize];
    for (int i = 0; i < size; ++i) {
      current[i] = nodes + group[i].node_index;
      rows[i] = tile.data + group[i].row * tile.row_stride;
    }
    for (int step = 0; step < steps; ++step)
#pragma GCC unroll 4
      for (int64_t i = 0; i < size; ++i) {
        const Node& node = *current[i];
        const Key key = kOneRow ? Keys<Real>::get_bits(tile.data + node.feature)
                                : Keys<Real>::to_biased_key(rows[i] + node.feature);
        current[i] = nodes + (node.children + (Key(key - node.first) < node.count));
        __builtin_prefetch(current[i]);
      }
    for (int i = 0; i < size; ++i) group[i].node_index = current[i] - nodes;
  }
}

template <class Real>
template <bool kOneRow>
void Traversal<Real>::advance_to_leaves(Tile<Real> tile, Cursor* active, int64_t count, int steps,
                                        Cursor* results) const {
  const Node* const nodes = nodes_.data();
  for (; count; steps = kStepsPerCheck) {
    advance_cursors<kOneRow>(tile, active, count, steps);
    int64_t active_count = 0;
    for (int64_t index = 0; index < count; ++index) {  // written to both lists, which saves a branch
      Cursor cursor = active[index];
      const Node& node = nodes[cursor.node_index];
      active[active_count] = cursor;
      active_count += node.children != cursor.node_index;
      cursor.node_index = node.first;
      results[cursor.output_index] = cursor;
    }
    count = active_count;
  }
}

// Advances kLockstepRows rows until all reach a leaf. If the nodes fit in cache, that is cheaper than cursor lists.
template <class Real>
[[gnu::noinline]] void Traversal<Real>::find_leaves_in_lockstep(Tile<Real> tile, uint32_t tree, Cursor* results) const {
  const Node* const nodes = nodes_.data();
  for (int64_t next = 0; next < tile.rows; next += kLockstepRows) {
    const int64_t first = std::min(next, tile.rows - kLockstepRows);
    const Node* current[kLockstepRows];
    std::fill_n(current, kLockstepRows, nodes + tree);
    const auto advance_rows = [&] {
      const Real* row = tile.data + first * tile.row_stride;
#pragma GCC unroll 8
      for (const Node*& node : current) {
        const Key key = Keys<Real>::to_biased_key(row + node->feature);
        node = nodes + (node->children + (Key(key - node->first) < node->count));
        row += tile.row_stride;
        asm("" : "+r"(row));  // prevents one address register per row
      }
    };
    const auto are_all_at_leaves = [&] {
      uint64_t moves = 0;
#pragma GCC unroll 8
      for (const Node* node : current) moves |= node->children ^ (node - nodes);
      return !moves;
    };
    for (int steps = initial_steps_; !are_all_at_leaves(); steps = 2) {
      do advance_rows();
      while (--steps > 0);
    }
#pragma GCC unroll 8
    for (int i = 0; i < kLockstepRows; ++i) results[first + i] = {uint32_t(current[i]->first), uint16_t(first + i), 0};
  }
}

template <class Real>
void Traversal<Real>::find_leaves(Tile<Real> tile, int64_t first, int64_t last, Cursor* results) const {
  if (tile.rows >= kLockstepRows && fits_in_cache()) {
    for (; first < last; ++first, results += tile.rows) find_leaves_in_lockstep(tile, first, results);
    return;
  }
  Real keys[kMaxPrecomputedKeys];
  const bool has_keys = tile.rows == 1 && tile.row_stride <= std::min(kMaxPrecomputedKeys, 8 * (last - first));
  for (int64_t column = 0; has_keys && column < tile.row_stride; ++column) {
    const Key key = Keys<Real>::to_biased_key(tile.data + column);
    std::memcpy(keys + column, &key, sizeof key);
  }
  Cursor cursors[kMaxCursors];
  for (uint32_t tree = first; tree < last;) {
    uint32_t count = 0;
    if (has_keys) {
      const uint32_t size = std::min(last - tree, kMaxCursors);
      for (; count < size; ++count) cursors[count] = {tree++, 0, uint16_t(count)};
      advance_to_leaves<true>({keys, 1, 0}, cursors, count, initial_steps_, results);
    } else {
      for (; tree < last && count + tile.rows <= kMaxCursors; ++tree)
        for (uint16_t row = 0; row < tile.rows; ++row, ++count) cursors[count] = {tree, row, uint16_t(count)};
      advance_to_leaves(tile, cursors, count, initial_steps_, results);
    }
    results += count;
  }
}

template <class Real>
void Traversal<Real>::run_tile(Tile<Real> tile, const Leaves& leaves, Sums sums) const {
  Cursor results[kMaxCursors];
  for (int64_t first = 0, last; first < tree_count_; first = last) {
    last = std::min(first + kMaxCursors / tile.rows, tree_count_);
    find_leaves(tile, first, last, results);
    leaves.add_weights(results, (last - first) * tile.rows, sums);
  }
}

template class Traversal<float>;
template class Traversal<double>;
template void Traversal<float>::advance_to_leaves<false>(Tile<float>, Cursor*, int64_t, int, Cursor*) const;
template void Traversal<double>::advance_to_leaves<false>(Tile<double>, Cursor*, int64_t, int, Cursor*) const;

}  // namespace trees
