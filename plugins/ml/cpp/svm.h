// Support vector machines, laid out as in LIBSVM: one decision value per pair of classes.
#pragma once

#include <memory>
#include <vector>

#include "kernel.h"

namespace ml {

enum class KernelType { linear, polynomial, rbf, sigmoid };

struct SvmParameters {
  KernelType kernel_type;
  float gamma, coef0, degree;
  int64_t feature_count;
  std::vector<float> vectors;         // [vector, feature]
  std::vector<int64_t> class_starts;  // the first vector index of each class, then the vector count
  std::vector<float> coefficients;    // [other class, vector]
  std::vector<float> rho;             // [pair]
  std::vector<float> prob_a, prob_b;  // [pair]: Platt scaling, for a classifier with probabilities
  std::vector<int64_t> labels;        // empty for a regressor, whose vectors all belong to the first of 2 classes
  bool is_one_class;
};

std::unique_ptr<Kernel> make_svm(SvmParameters parameters);

}  // namespace ml
