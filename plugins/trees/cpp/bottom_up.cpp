#include "bottom_up.h"

#include <algorithm>
#include <map>
#include <queue>

namespace trees {
namespace {

constexpr int kMaxLeaves = 256, kMaxPartialLeaves = 64, kRanksPerPlane = 254, kNaNByte = 255, kUnsignedToSigned = 128;
constexpr size_t kMaxSetTestsPerLeaf = 64;  // above this, the traversal's binary search is faster
constexpr size_t kMaxThresholdCopies = 16;  // a shared subtree is duplicated for each path to it
constexpr int kGroupSize = 8;               // interleaved binary searches

}  // namespace

template <class Real>
class BottomUpEvaluator<Real>::Builder {
 public:
  Builder(const Forest<Real>& forest, BottomUpEvaluator& evaluator) : forest_(forest), evaluator_(evaluator) {}

  bool build_trees() {
    std::vector<float> limits;
    for (Child root : forest_.roots) {
      limits.push_back(choose_path_limit(root));
      if (copied_thresholds_ > kMaxThresholdCopies * forest_.thresholds.size()) return false;
    }
    for (auto& [index, feature] : thresholds_by_feature_) add_feature(index, feature);
    evaluator_.plane_count_ = evaluator_.feature_planes_;
    for (size_t tree = 0; tree < limits.size(); ++tree) {
      const Child root = forest_.roots[tree];
      first_set_ = evaluator_.set_ends_.size();
      limit_ = limits[tree];
      remaining_steps_ = 0;
      root_paths_ = forest_.count_paths(root);
      add_subtree(root, tree, 1);
      const int steps = limit_ > 1 ? std::max<int>(std::lround(remaining_steps_), 1) : 0;
      evaluator_.trees_.push_back(
          {evaluator_.set_ends_.size(), evaluator_.blends_.size(), evaluator_.leaf_payloads_.size(), 0, steps});
      evaluator_.traversal_cycles_ += steps ? steps * kCyclesPerStep + kCyclesPerLeaf : 0;
      if (evaluator_.set_tests_.size() > kMaxSetTestsPerLeaf * evaluator_.leaf_payloads_.size()) return false;
    }
    return true;
  }

 private:
  struct FeatureThresholds {
    std::vector<Key> thresholds;
    uint32_t first_plane;
  };

  // Splits with more paths below them than the returned limit are evaluated bottom-up: most rows pass through them.
  float choose_path_limit(Child root) {
    const size_t max_leaves = forest_.count_paths(root) <= kMaxLeaves ? kMaxLeaves : kMaxPartialLeaves;
    std::priority_queue<std::pair<float, Child>> leaves;
    for (leaves.push({forest_.count_paths(root), root}); leaves.size() < max_leaves && !is_leaf(leaves.top().second);) {
      const Split& split = forest_.splits[leaves.top().second];
      leaves.pop();
      for (Child child : {split.low, split.high}) leaves.push({forest_.count_paths(child), child});
      copied_thresholds_ += split.threshold_count;
      std::vector<Key>& thresholds = thresholds_by_feature_[split.feature].thresholds;
      thresholds.insert(thresholds.end(), &forest_.thresholds[split.first_threshold],
                        &forest_.thresholds[split.first_threshold] + split.threshold_count);
    }
    return leaves.top().first;
  }

  void add_feature(uint32_t index, FeatureThresholds& entry) {
    std::vector<Key>& thresholds = entry.thresholds;
    std::sort(thresholds.begin(), thresholds.end());
    thresholds.erase(std::unique(thresholds.begin(), thresholds.end()), thresholds.end());
    int levels = 0;
    while (thresholds.size() >> levels) ++levels;
    std::vector<Key> heap(size_t{1} << levels, ~Key{0});
    for (size_t rank = 1; rank <= thresholds.size(); ++rank)
      heap[(heap.size() + rank) >> (__builtin_ctzll(rank) + 1)] = thresholds[rank - 1];
    const uint32_t planes = (thresholds.size() + kRanksPerPlane - 1) / kRanksPerPlane;
    entry.first_plane = evaluator_.feature_planes_;
    evaluator_.features_.push_back({index, entry.first_plane, planes, levels, std::move(heap)});
    evaluator_.feature_planes_ += planes;
    evaluator_.search_steps_ += levels;
  }

  // If the test must be false for NaN, the shift is 1 larger, which wraps kNaNByte to the minimum.
  ByteTest make_test(uint32_t feature, Key threshold, bool is_true_for_nan) const {
    const FeatureThresholds& entry = thresholds_by_feature_.at(feature);
    const size_t below =
        std::lower_bound(entry.thresholds.begin(), entry.thresholds.end(), threshold) - entry.thresholds.begin();
    const int shift = kUnsignedToSigned + !is_true_for_nan;
    return {uint32_t(entry.first_plane + below / kRanksPerPlane), uint8_t(shift),
            int8_t(below % kRanksPerPlane + shift)};
  }

  ByteTest make_test(const Split& split) {
    const Key* thresholds = &forest_.thresholds[split.first_threshold];
    if (split.threshold_count == 1) return make_test(split.feature, *thresholds, split.missing_is_high);
    for (uint32_t index = 0; index < split.threshold_count; ++index)
      evaluator_.set_tests_.push_back(make_test(split.feature, thresholds[index], split.missing_is_high && !index));
    const int64_t plane = evaluator_.feature_planes_ + evaluator_.set_ends_.size() - first_set_;
    evaluator_.set_ends_.push_back(evaluator_.set_tests_.size());
    evaluator_.plane_count_ = std::max(evaluator_.plane_count_, plane + 1);
    return {uint32_t(plane), 0, 0};
  }

  // Returns the slot that holds the result. Slots from `slot` up are free.
  uint8_t add_subtree(Child child, uint32_t node_index, uint8_t slot) {
    std::vector<uint32_t>& leaves = evaluator_.leaf_payloads_;
    if (const float paths = forest_.count_paths(child); paths <= limit_) {
      leaves.push_back(limit_ > 1 ? node_index : evaluator_.leaves_.get_payload(~child));
      remaining_steps_ += estimate_depth(paths) * (paths < root_paths_ ? paths / root_paths_ : 1);
      return 0;
    }
    const Split& split = forest_.splits[child];
    const size_t first_leaf = leaves.size();
    const uint32_t children = evaluator_.traversal_.get_child_index(child);
    const uint8_t low = add_subtree(split.low, children, slot), low_leaf_count = leaves.size() - first_leaf;
    const uint8_t high = add_subtree(split.high, children + 1, low ? slot + 1 : slot);
    evaluator_.blends_.push_back({make_test(split), low, high, slot, low_leaf_count});
    evaluator_.slot_count_ = std::max<int64_t>(evaluator_.slot_count_, slot + 1);
    return slot;
  }

  const Forest<Real>& forest_;
  BottomUpEvaluator& evaluator_;
  std::map<uint32_t, FeatureThresholds> thresholds_by_feature_;
  size_t copied_thresholds_ = 0;
  // State of the current tree.
  size_t first_set_ = 0;
  float limit_ = 0, root_paths_ = 0;
  double remaining_steps_ = 0;
};

template <class Real>
auto BottomUpEvaluator<Real>::try_build(const Forest<Real>& forest, const Traversal<Real>& traversal,
                                        const Leaves& leaves) -> std::optional<BottomUpEvaluator> {
  BottomUpEvaluator evaluator(traversal, leaves);
  if (!Builder(forest, evaluator).build_trees()) return {};
  evaluator.collect_leaf_values();
  return evaluator;
}

template <class Real>
void BottomUpEvaluator<Real>::collect_leaf_values() {
  std::vector<float> values;
  for (Tree& tree : trees_)
    for (bool has_target = false; values.size() < tree.leaves;) {
      if (tree.remaining_steps) return;
      const std::optional<Leaves::LeafWeight> weight = leaves_.get_single_weight(leaf_payloads_[values.size()]);
      if (!weight || weight->value != float(weight->value) ||
          (weight->value != 0 && has_target && weight->target != tree.target))
        return;
      if (weight->value != 0) {
        tree.target = weight->target;
        has_target = true;
      }
      values.push_back(weight->value);
    }
  values.resize(values.size() + kMaxPermutedLeaves);
  values_ = std::move(values);
}

template <class Real>
double BottomUpEvaluator<Real>::estimate_cycles(int64_t rows, const Ukernels& ukernels) const {
  const int64_t vectors = (rows + ukernels.width - 1) / ukernels.width;
  const double per_row =
      traversal_cycles_ + search_steps_ + 4 * features_.size() + (is_target_major() ? 1 : 4) * trees_.size();
  return rows * per_row + (blends_.size() + set_tests_.size() / 2 + 4 * feature_planes_) * (4 + 2 * vectors);
}

template <class Real>
void BottomUpEvaluator<Real>::compute_ranks(Tile<Real> tile, uint8_t* planes) const {
  // Processes blocks of rows that stay in the L1 cache across features.
  for (int64_t first = 0; first < tile.rows; first += kMaxVectorBytes) {
    const Real* rows[kMaxVectorBytes];
    for (int64_t i = 0; i < kMaxVectorBytes; ++i)
      rows[i] = tile.data + std::min(first + i, tile.rows - 1) * tile.row_stride;
    const int64_t count = std::min(kMaxVectorBytes, tile.rows - first);
    for (const Feature& feature : features_) {
      Key keys[kMaxVectorBytes];
      int32_t ranks[kMaxVectorBytes] = {};
      for (int64_t i = 0; i < kMaxVectorBytes; ++i) keys[i] = Keys<Real>::to_key(rows[i][feature.index]);
      const Key* const heap = feature.heap.data();
      for (int64_t group = 0; group < count; group += kGroupSize) {
        size_t heap_index[kGroupSize];
#pragma GCC unroll 16
        for (int i = 0; i < kGroupSize; ++i) heap_index[i] = 1;
        for (int level = 0; level < feature.levels; ++level)
#pragma GCC unroll 16
          for (int i = 0; i < kGroupSize; ++i)
            heap_index[i] = 2 * heap_index[i] + (keys[group + i] >= heap[heap_index[i]]);
#pragma GCC unroll 16
        for (int i = 0; i < kGroupSize; ++i) ranks[group + i] = heap_index[i] - feature.heap.size();
      }
      for (uint32_t plane = 0; plane < feature.plane_count; ++plane) {
        uint8_t* bytes = planes + (feature.first_plane + plane) * kTileRows + first;
        for (int64_t i = 0; i < kMaxVectorBytes; ++i) {
          const int32_t byte = std::clamp<int32_t>(ranks[i] - plane * kRanksPerPlane, 0, kRanksPerPlane);
          bytes[i] = keys[i] >= Keys<Real>::kFirstNaN ? kNaNByte : byte;
        }
      }
    }
  }
}

template <class Real>
void BottomUpEvaluator<Real>::run_tile(Tile<Real> tile, const Ukernels& ukernels, uint8_t* scratch, Sums sums) const {
  uint8_t *const planes = scratch, *const slots = scratch + plane_count_ * kTileRows;
  std::fill_n(slots, kTileRows, 0);
  compute_ranks(tile, planes);
  Tree start{};
  for (const Tree& tree : trees_) {
    for (size_t set = start.sets; set < tree.sets; ++set) {
      const size_t first = set ? set_ends_[set - 1] : 0;
      uint8_t* plane = planes + (feature_planes_ + set - start.sets) * kTileRows;
      ukernels.compute_parity(&set_tests_[first], set_ends_[set] - first, planes, plane, tile.rows);
    }
    ukernels.apply_blends(blends_.data() + start.blends, tree.blends - start.blends, planes, slots, tile.rows);
    const uint8_t* reached = tree.blends == start.blends ? slots : slots + kTileRows;
    const int leaf_count = tree.leaves - start.leaves;
    if (is_target_major() && sums.data_f32) {
      ukernels.accumulate_f32(&values_[start.leaves], leaf_count, reached, sums.data_f32, tile.rows);
    } else if (is_target_major()) {
      ukernels.accumulate_f64(&values_[start.leaves], leaf_count, reached, sums.data + tree.target * sums.target_stride,
                              tile.rows);
    } else {
      Cursor cursors[kTileRows], results[kTileRows];
      for (uint16_t row = 0; row < tile.rows; ++row)
        cursors[row] = {leaf_payloads_[start.leaves + reached[row]], row, row};
      if (tree.remaining_steps) traversal_.advance_to_leaves(tile, cursors, tile.rows, tree.remaining_steps, results);
      leaves_.add_weights(tree.remaining_steps ? results : cursors, tile.rows, sums);
    }
    start = tree;
  }
}

template class BottomUpEvaluator<float>;
template class BottomUpEvaluator<double>;

}  // namespace trees
