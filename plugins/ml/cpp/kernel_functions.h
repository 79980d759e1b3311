// SVM kernel functions of input rows and support vectors, inlined into one caller per instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>

#include "svm.h"

namespace ml {

constexpr int64_t kPanelWidth = 64;  // support vectors are packed as [panel, feature, kPanelWidth]

// exp(x) for x <= 0, in a form that compilers vectorize.
[[gnu::always_inline]] inline float compute_exp(float x) {
  constexpr float kMinExponent = -87, kRoundingBias = 0x1.8p23f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const float shifted = x * float(M_LOG2E) + kRoundingBias, n = shifted - kRoundingBias,
              r = x - n * kLn2High - n * kLn2Low;
  float series = 1.f / 5040;
  for (float coefficient : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f}) series = series * r + coefficient;
  uint32_t bits;
  std::memcpy(&bits, &shifted, sizeof bits);
  bits = (bits + 127) << 23;
  float power;
  std::memcpy(&power, &bits, sizeof power);
  return x < kMinExponent ? 0 : series * power;
}

[[gnu::always_inline]] inline float compute_tanh(float x) {
  const float e = compute_exp(-2 * std::abs(x)), square = x * x;
  const float near_zero = x * (1 + square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315))));
  return std::abs(x) < 0.2f ? near_zero : std::copysign((1 - e) / (1 + e), x);
}

// Dot products with one panel, or squared distances. Distances are summed directly, which avoids cancellation.
// `k` is the feature count.
template <int kLanes, int kRows, bool kIsDistance>
[[gnu::always_inline]] inline void multiply_panel(const float* x, const float* panel, int64_t k, float* y,
                                                  int64_t stride) {
  typedef float Vector __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
  constexpr int kVectors = kLanes == 16 || kRows == 1 ? 4 : 2;
  for (int64_t first = 0; first < kPanelWidth; first += kVectors * kLanes) {
    Vector sums[kRows * kVectors] = {};
    for (int64_t feature = 0; feature < k; ++feature)
#pragma GCC unroll 16
      for (int i = 0; i < kRows * kVectors; ++i) {
        const Vector vector = reinterpret_cast<const Vector*>(panel + feature * kPanelWidth + first)[i % kVectors];
        const float element = x[i / kVectors * k + feature];
        sums[i] += kIsDistance ? (vector - element) * (vector - element) : vector * element;
      }
#pragma GCC unroll 16
    for (int i = 0; i < kRows * kVectors; ++i)
      reinterpret_cast<Vector*>(y + i / kVectors * stride + first)[i % kVectors] = sums[i];
  }
}

template <int kLanes, bool kIsDistance>
[[gnu::always_inline]] inline void multiply_panels(const float* x, int64_t rows, const float* panels, int64_t k,
                                                   float* y, int64_t stride) {
  for (int64_t first = 0; first < stride; first += kPanelWidth) {
    const float* panel = panels + first * k;
    int64_t row = 0;
    for (; row + 4 <= rows; row += 4)
      multiply_panel<kLanes, 4, kIsDistance>(x + row * k, panel, k, y + row * stride + first, stride);
    for (; row < rows; ++row)
      multiply_panel<kLanes, 1, kIsDistance>(x + row * k, panel, k, y + row * stride + first, stride);
  }
}

// Fills y[row, vector]. `stride` is the vector count, rounded up to kPanelWidth.
template <int kLanes>
[[gnu::always_inline]] inline void compute_kernel_values(const SvmParameters& parameters, const float* panels,
                                                         const float* x, int64_t rows, float* y, int64_t stride) {
  const float gamma = parameters.gamma, coef0 = parameters.coef0, degree = parameters.degree;
  const int64_t count = rows * stride;
  if (parameters.kernel_type == KernelType::rbf) {
    multiply_panels<kLanes, true>(x, rows, panels, parameters.feature_count, y, stride);
    for (int64_t i = 0; i < count; ++i) y[i] = compute_exp(-gamma * y[i]);
    return;
  }
  multiply_panels<kLanes, false>(x, rows, panels, parameters.feature_count, y, stride);
  if (parameters.kernel_type == KernelType::sigmoid) {
    for (int64_t i = 0; i < count; ++i) y[i] = compute_tanh(gamma * y[i] + coef0);
  } else if (parameters.kernel_type == KernelType::polynomial && degree >= 0 && degree < 16 && degree == int(degree)) {
    const int bits = degree;
    for (int64_t i = 0; i < count; ++i) {
      const float base = gamma * y[i] + coef0, square = base * base, fourth = square * square;
      y[i] =
          (bits & 1 ? base : 1) * (bits & 2 ? square : 1) * (bits & 4 ? fourth : 1) * (bits & 8 ? fourth * fourth : 1);
    }
  } else if (parameters.kernel_type == KernelType::polynomial) {
    for (int64_t i = 0; i < count; ++i) y[i] = std::pow(gamma * y[i] + coef0, degree);
  }
}

}  // namespace ml
