// Maps a row's sums to its scores and label.
#pragma once

#include <cstdint>
#include <vector>

namespace trees {

// Numbered as in ONNX's TreeEnsemble.
enum class Transform { none, softmax, logistic, softmax_zero, probit };

// A classifier with two classes may have weights for one score only.
struct SharedScore {
  int target = -1;       // -1 if no score is shared
  double threshold = 0;  // the scores are [2 * threshold - score, score]
};

struct Scoring {
  double scale;
  std::vector<double> base;  // one for each target
  Transform transform;
  SharedScore shared;
  std::vector<int64_t> labels;  // empty for a regressor

  // Writes the scores, and returns the predicted class's index.
  template <class Score>
  int64_t write_scores(const double* sums, int64_t stride, bool is_nan_unset, Score* scores) const;
};

}  // namespace trees
