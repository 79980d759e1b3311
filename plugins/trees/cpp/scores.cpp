#include "scores.h"

#include <algorithm>
#include <cmath>

namespace trees {
namespace {

// Winitzki's approximation, as in ONNX's reference and in ONNX Runtime.
double compute_probit(double probability) {
  constexpr double kA = 0.147;
  const double x = 2 * probability - 1, log = std::log((1 - x) * (1 + x)), half_sum = 2 / (M_PI * kA) + log / 2;
  return std::copysign(std::sqrt(2 * (std::sqrt(half_sum * half_sum - log / kA) - half_sum)), x);
}

template <class Score>
void apply_softmax(Score* first, Score* last, Score max_score, bool excludes_zeros) {
  Score total = 0;
  for (Score* score = first; score < last; ++score)
    total += * score = excludes_zeros && std::abs(*score) <= Score(1e-7) ? 0 : std::exp(*score - max_score);
  for (Score* score = first; score < last; ++score) *score /= total;
}

}  // namespace

template <class Score>
int64_t Scoring::write_scores(const double* sums, int64_t stride, bool is_nan_unset, Score* scores) const {
  const int64_t count = base.size();
  int64_t top_class = 0;
  Score max_score = -INFINITY;
  for (int64_t target = 0; target < count; ++target) {
    const double sum = sums[target * stride];
    const Score score = scores[target] = (is_nan_unset && std::isnan(sum) ? 0 : sum) * scale + base[target];
    top_class += (target - top_class) * (score > max_score);
    max_score = std::max(max_score, score);
  }
  if (shared.target >= 0) {
    const Score score = scores[shared.target];
    top_class = score > shared.threshold;
    scores[0] = 2 * shared.threshold - score;
    scores[1] = score;
    max_score = scores[top_class];
  }
  if (transform == Transform::logistic) {
    for (Score* score = scores; score < scores + count; ++score) *score = 1 / (1 + std::exp(-*score));
  } else if (transform == Transform::probit) {
    std::transform(scores, scores + count, scores, compute_probit);
  } else if (transform != Transform::none) {
    apply_softmax(scores, scores + count, max_score, transform == Transform::softmax_zero);
    if (transform == Transform::softmax_zero) top_class = std::max_element(scores, scores + count) - scores;
  }
  return top_class;
}

template int64_t Scoring::write_scores(const double*, int64_t, bool, float*) const;
template int64_t Scoring::write_scores(const double*, int64_t, bool, double*) const;

}  // namespace trees
