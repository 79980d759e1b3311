#include "ukernels/rows.h"

#include "ukernels/functions.h"

namespace opweld::simd {
namespace {

// Sums term(offset, lanes) in four accumulators to hide latency. Long rows use pairwise summation to bound the error.
template <class Term>
float sum_terms(int64_t offset, int64_t end, const Term& term_argument) {
  const Term term = term_argument;  // a local copy cannot alias the stores
  constexpr int64_t kMaxSequentialCount = 8192;
  if (end - offset > kMaxSequentialCount) {
    const int64_t middle = offset + (end - offset) / 2 / kLanes * kLanes;
    return sum_terms(offset, middle, term) + sum_terms(middle, end, term);
  }
  Vec sums[4] = {};
  for (; offset + 4 * kLanes <= end; offset += 4 * kLanes) {
    OPWELD_UNROLL
    for (int chain = 0; chain < 4; ++chain) sums[chain] += term(offset + chain * kLanes, kLanes);
  }
  for_vectors(end - offset,
              [&](int64_t index, int lanes) { sums[0] += fill_tail_lanes(term(offset + index, lanes), lanes, 0); });
  return reduce_add_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

}  // namespace

template <Isa>
float sum_row(const float* source, int64_t count) {
  return sum_terms(0, count, [=](int64_t offset, int lanes) { return load(source + offset, lanes); });
}

template <Isa>
float sum_squares(const float* source, int64_t count, float center) {
  return sum_terms(0, count, [=](int64_t offset, int lanes) {
    const Vec deviation = load(source + offset, lanes) - center;
    return deviation * deviation;
  });
}

template <Isa>
void divide_row(float* target, const float* divisors, int64_t count) {
  for_vectors(count, [=](int64_t offset, int lanes) {
    store(target + offset, load(target + offset, lanes) / load(divisors + offset, lanes), lanes);
  });
}

template <Isa>
void add_row(float* target, const float* source, int64_t count) {
  for_vectors(count, [=](int64_t offset, int lanes) {
    store(target + offset, load(target + offset, lanes) + load(source + offset, lanes), lanes);
  });
}

template <Isa>
void compute_row_softmax(float* target, const float* source, int64_t count, bool is_log) {
  Vec lane_maxima = splat(-kInfinity);
  for_vectors_unrolled(count, [&](int64_t offset, int lanes) {
    lane_maxima = max_vec(lane_maxima, fill_tail_lanes(load(source + offset, lanes), lanes, -kInfinity));
  });
  const float row_max = reduce_max_lanes(lane_maxima);
  const auto store_and_sum = [&](auto select_output) {
    return sum_terms(0, count, [=](int64_t offset, int lanes) {
      const Vec shifted = load(source + offset, lanes) - row_max, weight = exp_nonpositive(shifted);
      store(target + offset, select_output(shifted, weight), lanes);
      return weight;
    });
  };
  const float weight_sum = is_log ? store_and_sum([](Vec shifted, Vec) { return shifted; })
                                  : store_and_sum([](Vec, Vec weight) { return weight; });
  const float factor = is_log ? 1.0f : 1.0f / weight_sum;
  float shift = is_log ? __builtin_logf(weight_sum) : 0.0f;
  // Adding the maximum's weight of 1 rounds away small weights, so sum them separately for log1p.
  if (is_log && weight_sum < 1.01f)
    shift = __builtin_log1pf(sum_terms(0, count, [=](int64_t offset, int lanes) {
      const Vec shifted = load(target + offset, lanes);
      return shifted < 0.0f ? exp_nonpositive(shifted) : Vec{};
    }));
  for_vectors_unrolled(count, [=](int64_t offset, int lanes) {
    store(target + offset, load(target + offset, lanes) * factor - shift, lanes);
  });
}

template <Isa isa>
void normalize_row(const Normalization& normalization, float* target, const float* source) {
  const int64_t count = normalization.count;
  const float *scale = normalization.scale, *bias = normalization.bias;
  const float mean = normalization.subtracts_mean ? sum_row<isa>(source, count) / count : 0.0f;
  float mean_error = 0;  // the rounding error of `mean`
  const auto deviation = [&](int64_t offset, int lanes) { return (load(source + offset, lanes) - mean) - mean_error; };
  const auto compute_variance = [&] {
    const auto square = [&](int64_t offset, int lanes) { return deviation(offset, lanes) * deviation(offset, lanes); };
    return sum_terms(0, count, square) / count;
  };
  float variance = compute_variance();
  if (normalization.subtracts_mean && (mean * mean > kMaxSquaredMeanRatio * variance || variance == kInfinity)) {
    mean_error = sum_terms(0, count, deviation) / count;
    variance = compute_variance();
  }
  const float factor = 1.0f / __builtin_sqrtf(variance + normalization.epsilon);
  for_vectors(count, [&, mean_error](int64_t offset, int lanes) {
    const Vec scaled = ((load(source + offset, lanes) - mean) - mean_error) * factor * load(scale + offset, lanes);
    store(target + offset, bias ? scaled + load(bias + offset, lanes) : scaled, lanes);
  });
}

OPWELD_INSTANTIATE(sum_row);
OPWELD_INSTANTIATE(divide_row);
OPWELD_INSTANTIATE(sum_squares);
OPWELD_INSTANTIATE(add_row);
OPWELD_INSTANTIATE(compute_row_softmax);
OPWELD_INSTANTIATE(normalize_row);

}  // namespace opweld::simd
