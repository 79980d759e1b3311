// Maps (tree id, node id) to an index in the model's node lists. Throws std::invalid_argument for invalid ids.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <stdexcept>
#include <string>
#include <vector>

namespace trees {

class NodeIndex {
 public:
  // `trees` and `ids` must outlive this object.
  NodeIndex(const int64_t* trees, const int64_t* ids, int64_t count) : trees_(trees), ids_(ids), sorted_(count) {
    const auto precedes = [&](int32_t a, int32_t b) { return get_id(a) < get_id(b); };
    std::iota(sorted_.begin(), sorted_.end(), 0);
    if (!std::is_sorted(sorted_.begin(), sorted_.end(), precedes)) std::sort(sorted_.begin(), sorted_.end(), precedes);
    for (size_t position = 1; position < sorted_.size(); ++position)
      if (!precedes(sorted_[position - 1], sorted_[position]))
        throw_invalid_node(get_id(sorted_[position]), " must have unique nodes_nodeids; got twice the id ");
  }

  int32_t find_node(int64_t tree, int64_t id) {
    const NodeId query(tree, id);
    size_t position = first_of_tree_ + id;  // a tree's nodes are nearly always numbered without gaps
    if (position >= sorted_.size() || get_id(sorted_[position]) != query) {
      const auto precedes = [&](int32_t node_index, NodeId other) { return get_id(node_index) < other; };
      position = std::lower_bound(sorted_.begin(), sorted_.end(), query, precedes) - sorted_.begin();
      if (position == sorted_.size() || get_id(sorted_[position]) != query)
        throw_invalid_node(query, " must list each referenced id in nodes_nodeids; it has no node ");
      first_of_tree_ = position - id;
    }
    return sorted_[position];
  }

 private:
  using NodeId = std::pair<int64_t, int64_t>;

  NodeId get_id(int32_t node_index) const { return {trees_[node_index], ids_[node_index]}; }

  [[noreturn]] static void throw_invalid_node(NodeId id, const char* problem) {
    throw std::invalid_argument("tree " + std::to_string(id.first) + problem + std::to_string(id.second));
  }

  const int64_t *trees_, *ids_;
  std::vector<int32_t> sorted_;
  size_t first_of_tree_ = 0;
};

}  // namespace trees
