#include "forest.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>
#include <unordered_map>

namespace trees {
namespace {

std::vector<uint32_t> count_parents(const Nodes& nodes) {
  std::vector<uint32_t> parents(nodes.modes.size());
  for (const auto* children : {&nodes.if_true, &nodes.if_false})
    for (Child child : *children)
      if (!is_leaf(child)) ++parents[child];
  return parents;
}

std::vector<Child> sort_topologically(const Nodes& nodes, std::vector<uint32_t> parent_counts) {
  std::vector<Child> order, ready;
  for (size_t node = 0; node < parent_counts.size(); ++node)
    if (!parent_counts[node]) ready.push_back(node);
  while (!ready.empty()) {
    const Child node = order.emplace_back(ready.back());
    ready.pop_back();
    for (Child child : {nodes.if_true[node], nodes.if_false[node]})
      if (!is_leaf(child) && !--parent_counts[child]) ready.push_back(child);
  }
  if (order.size() < parent_counts.size())
    throw std::invalid_argument("the nodes must form trees; got " +
                                std::to_string(parent_counts.size() - order.size()) + " nodes in or below a cycle");
  return order;
}

std::unordered_map<Child, const double*> find_sets(const Nodes& nodes) {
  std::unordered_map<Child, const double*> sets;
  const double* member = nodes.members.data();
  for (size_t node = 0; node < nodes.modes.size(); ++node)
    if (Mode(nodes.modes[node]) == Mode::member) {
      sets[node] = member;
      while (!std::isnan(*member++)) continue;
    }
  return sets;
}

template <class Real, class Key>
void append_member_thresholds(std::vector<double>& values, std::vector<Key>& thresholds) {
  values.erase(std::remove_if(values.begin(), values.end(), [](double x) { return std::isnan(x); }), values.end());
  std::sort(values.begin(), values.end());
  values.erase(std::unique(values.begin(), values.end()), values.end());
  for (double value : values)
    for (bool is_strict : {false, true}) toggle_threshold(thresholds, Keys<Real>::find_lower_bound(value, is_strict));
}

}  // namespace

template <class Real>
Forest<Real>::Forest(const Nodes& nodes)
    : roots(nodes.roots), splits(nodes.modes.size()), path_counts(nodes.modes.size()) {
  std::vector<uint32_t> parents = count_parents(nodes);
  const std::vector<Child> order = sort_topologically(nodes, parents);
  const auto sets = find_sets(nodes);
  for (Child root : roots)
    if (!is_leaf(root)) ++parents[root];

  std::vector<double> values;
  std::vector<Key> node_keys;
  for (Child node : order) {
    if (!parents[node]) continue;
    const Mode mode = Mode(nodes.modes[node]);
    const double threshold = nodes.thresholds[node];
    const uint32_t feature = nodes.features[node];
    const Child if_true = nodes.if_true[node];
    Child if_false = nodes.if_false[node];
    bool missing_is_true = nodes.missing_is_true[node] || mode == Mode::not_equal;
    bool lowest_is_true = mode == Mode::not_equal;
    node_keys.clear();
    if (mode < Mode::equal) {
      if (!std::isnan(threshold)) {
        node_keys.push_back(Keys<Real>::find_lower_bound(threshold, mode == Mode::less_equal || mode == Mode::greater));
        lowest_is_true = mode == Mode::less_equal || mode == Mode::less;
      }
    } else {
      values.assign(mode != Mode::member, threshold);
      if (mode == Mode::member)
        for (const double* member = sets.at(node); !std::isnan(*member); ++member) values.push_back(*member);
      // Converters encode a set of categories as a chain of equalities that share their true branch.
      while (mode == Mode::equal && !is_leaf(if_false) && Mode(nodes.modes[if_false]) == Mode::equal &&
             parents[if_false] == 1 && nodes.features[if_false] == feature && nodes.if_true[if_false] == if_true) {
        values.push_back(nodes.thresholds[if_false]);
        missing_is_true |= nodes.missing_is_true[if_false];
        parents[if_false] = 0;
        if_false = nodes.if_false[if_false];
      }
      append_member_thresholds<Real>(values, node_keys);
    }
    if (!node_keys.empty() && node_keys.front() == 0) {
      node_keys.erase(node_keys.begin());
      lowest_is_true = !lowest_is_true;
    }
    if (node_keys.empty()) node_keys.push_back(Keys<Real>::kFirstNaN);
    splits[node] = {feature,
                    uint32_t(thresholds.size()),
                    uint32_t(node_keys.size()),
                    lowest_is_true ? if_true : if_false,
                    lowest_is_true ? if_false : if_true,
                    missing_is_true != lowest_is_true};
    thresholds.insert(thresholds.end(), node_keys.begin(), node_keys.end());
  }
  for (auto node = order.rbegin(); node != order.rend(); ++node)
    if (const Split& split = splits[*node]; split.threshold_count)
      path_counts[*node] = count_paths(split.low) + count_paths(split.high);
}

template struct Forest<float>;
template struct Forest<double>;

}  // namespace trees
