#include "leaves.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace trees {
namespace {

constexpr int64_t kMaxDenseCellsPerWeight = 16;  // a row of fixed length is added without a mispredicted branch

template <class To, class From>
To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace

Leaves::Leaves(const Weights& weights)
    : aggregate_(weights.aggregate), width_(weights.target_count), starts_(weights.leaf_count + 1) {
  const auto for_each_weight = [&](auto&& visit) {
    for (size_t index = 0; index < weights.values.size(); ++index)
      if (weights.values[index] != 0 || !are_summed())
        visit(weights.leaves[index], LeafWeight{weights.values[index], weights.targets[index]});
  };
  for_each_weight([&](uint32_t leaf, LeafWeight) { ++starts_[leaf]; });
  const uint32_t max_weight_count = *std::max_element(starts_.begin(), starts_.end());
  std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
  const bool are_floats =
      std::all_of(weights.values.begin(), weights.values.end(), [](double x) { return x == float(x); });
  // One target is summed in float32, bit-identical to ONNX Runtime. For more targets, float64 preserves ties.
  if (are_summed() && max_weight_count <= 1 && are_floats && !weights.is_f64 && width_ == 1) {
    layout_ = Layout::in_payload;
    payloads_.resize(weights.leaf_count);
    for_each_weight(
        [&](uint32_t leaf, LeafWeight weight) { payloads_[leaf] = bit_cast<uint32_t>(float(weight.value)); });
  } else if (are_summed() && max_weight_count <= 1) {
    layout_ = Layout::single;
    weights_.resize(weights.leaf_count);
    for_each_weight([&](uint32_t leaf, LeafWeight weight) { weights_[leaf] = weight; });
  } else if (are_summed() && are_floats && weights.leaf_count * width_ <= kMaxDenseCellsPerWeight * starts_.back()) {
    layout_ = Layout::dense;
    width_ = (width_ + kRowAlignment - 1) / kRowAlignment * kRowAlignment;
    table_.resize(weights.leaf_count * width_);
    for_each_weight([&](uint32_t leaf, LeafWeight weight) { table_[leaf * width_ + weight.target] += weight.value; });
  } else {
    weights_.resize(starts_.back());
    for_each_weight([&](uint32_t leaf, LeafWeight weight) { weights_[--starts_[leaf]] = weight; });
  }
  if (layout_ != Layout::sparse) starts_ = std::vector<uint32_t>();
}

std::optional<Leaves::LeafWeight> Leaves::get_single_weight(uint32_t payload) const {
  if (layout_ == Layout::in_payload) return LeafWeight{bit_cast<float>(payload), 0};
  return layout_ == Layout::single ? std::optional(weights_[payload]) : std::nullopt;
}

Sums Leaves::init_sums(void* memory, int64_t rows, bool is_target_major, const Ukernels& ukernels) const {
  Sums sums{nullptr, nullptr, rows, is_target_major ? 1 : width_, is_target_major ? rows : 1, &ukernels};
  if (layout_ == Layout::in_payload) {
    std::fill_n(sums.data_f32 = static_cast<float*>(memory), rows, 0.f);
  } else {
    std::fill_n(sums.data = static_cast<double*>(memory), rows * width_, are_summed() ? 0.0 : NAN);  // fmin ignores NaN
  }
  return sums;
}

void Leaves::add_weights(const Cursor* cursors, int64_t count, Sums sums) const {
  if (layout_ == Layout::dense) return sums.ukernels->add_rows(table_.data(), width_, cursors, count, sums.data);
  if (layout_ == Layout::in_payload && sums.rows == 1) {
    const auto plus = [](float sum, Cursor cursor) { return sum + bit_cast<float>(cursor.node_index); };
    *sums.data_f32 = std::accumulate(cursors, cursors + count, *sums.data_f32, plus);
    return;
  }
  if (layout_ == Layout::in_payload) {
    for (const Cursor* cursor = cursors; cursor < cursors + count; ++cursor)
      sums.data_f32[cursor->row] += bit_cast<float>(cursor->node_index);
    return;
  }
  const auto get_sum = [&](Cursor cursor, LeafWeight weight) -> double& {
    return sums.data[cursor.row * sums.row_stride + weight.target * sums.target_stride];
  };
  if (layout_ == Layout::single) {
    for (const Cursor* cursor = cursors; cursor < cursors + count; ++cursor)
      get_sum(*cursor, weights_[cursor->node_index]) += weights_[cursor->node_index].value;
    return;
  }
  for (const Cursor* cursor = cursors; cursor < cursors + count; ++cursor)
    for (uint32_t index = starts_[cursor->node_index]; index < starts_[cursor->node_index + 1]; ++index) {
      const double value = weights_[index].value;
      double& sum = get_sum(*cursor, weights_[index]);
      sum = are_summed() ? sum + value : aggregate_ == Aggregate::min ? std::fmin(sum, value) : std::fmax(sum, value);
    }
}

}  // namespace trees
