// The kernel: partitions a request among threads, and selects top-down traversal or bottom-up evaluation.
#pragma once

#include <memory>

#include "bottom_up.h"
#include "opweld_kernel.h"
#include "scores.h"
#include "traversal.h"

namespace trees {

class Ensemble : public opweld_kernel {
 public:
  // The features are float64 if weights.is_f64, and the scores if `has_f64_scores`.
  static std::unique_ptr<Ensemble> create_ensemble(const Nodes& nodes, const Weights& weights, Scoring scoring,
                                                   bool has_f64_scores);
  virtual ~Ensemble() = default;

 protected:
  Ensemble() : opweld_kernel{} {}
};

}  // namespace trees
