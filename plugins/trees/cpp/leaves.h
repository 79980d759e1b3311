// Leaf weights, and their accumulation into each row's sums.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "ukernels.h"

namespace trees {

// Numbered as in ONNX's TreeEnsemble.
enum class Aggregate { average, sum, min, max };

// The model's weights. A leaf may have any number of them, in any order.
struct Weights {
  std::vector<uint32_t> leaves, targets;
  std::vector<double> values;
  uint32_t leaf_count, target_count;
  Aggregate aggregate;
  bool is_f64;  // whether the model computes in float64
};

// The running scores of a tile. Trees are added in their order, so a row's scores do not depend on its batch.
struct Sums {
  double* data;
  float* data_f32;  // replaces `data`, for a single target in float32
  int64_t rows, row_stride, target_stride;
  const Ukernels* ukernels;
};

class Leaves {
 public:
  struct LeafWeight {
    double value;
    uint32_t target;
  };

  explicit Leaves(const Weights& weights);

  // A leaf's representation in a Cursor: its index, or its weight's bits with Layout::in_payload.
  uint32_t get_payload(uint32_t leaf) const { return layout_ == Layout::in_payload ? payloads_[leaf] : leaf; }
  // The leaf's weight, if weights are summed and no leaf has more than one.
  std::optional<LeafWeight> get_single_weight(uint32_t payload) const;

  bool are_summed() const { return aggregate_ == Aggregate::sum || aggregate_ == Aggregate::average; }
  int64_t sums_per_row() const { return width_; }
  // Initializes the sums of `rows` rows in `memory`.
  Sums init_sums(void* memory, int64_t rows, bool is_target_major, const Ukernels& ukernels) const;
  void add_weights(const Cursor* cursors, int64_t count, Sums sums) const;

 private:
  enum class Layout { in_payload, single, dense, sparse };

  Aggregate aggregate_;
  Layout layout_ = Layout::sparse;
  int64_t width_;
  std::vector<uint32_t> payloads_;
  std::vector<LeafWeight> weights_;
  std::vector<uint32_t> starts_;  // sparse: each leaf's offset in weights_
  std::vector<float> table_;      // dense: [leaf, width]
};

}  // namespace trees
