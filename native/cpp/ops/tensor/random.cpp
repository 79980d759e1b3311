#include "ops/tensor/random.h"

#include <atomic>
#include <cmath>
#include <numeric>
#include <random>

#include "ops/tensor/elementwise.h"
#include "ops/tensor/scalar_ops.h"
#include "runtime/copy.h"
#include "runtime/parallel.h"
#include "runtime/scratch.h"
#include "ukernels/rows.h"

namespace opweld {
namespace {

// SplitMix64 is counter-based, so threads share no state.
uint64_t generate_bits(uint64_t counter) {
  uint64_t bits = counter * 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// The values are in the open interval (0, 1).
Tensor generate_uniform(const Dims& shape, uint64_t start) {
  const Tensor result = Tensor::empty(DType::f32, shape);
  float* output = result.data<float>();
  parallel_for(result.size(), result.size() * 2, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index)
      output[index] = (static_cast<int>(generate_bits(start + index) >> 41) + 0.5f) * 0x1p-23f;
  });
  return result;
}

// The seeded counter of one kernel, which all its requests share.
std::shared_ptr<std::atomic<uint64_t>> make_counter(const Attributes& attributes) {
  const uint64_t seed =
      attributes.has("seed") ? std::hash<float>()(attributes.real("seed", 0)) : std::random_device()();
  return std::make_shared<std::atomic<uint64_t>>(generate_bits(seed));
}

}  // namespace

KernelPtr make_random(const Attributes& attributes) {
  using Kind = simd::MapKind;
  const bool is_normal = attributes["op"].text().find("Normal") != std::string::npos,
             uses_input_shape = !attributes.has("shape");
  const float low = attributes.real("low", 0), high = attributes.real("high", 1);
  // Box-Muller transform: sqrt(-2 log u) * cos(2 pi v)
  const std::vector<Instruction> box_muller = {
      {{Kind::log}, 0, 0},
      {{Kind::linear, -2, 0}, 2, 2},
      {{Kind::sqrt}, 3, 3},
      {{Kind::linear, 2 * M_PI, 0}, 1, 1},
      {{Kind::cos}, 5, 5},
      {{Kind::mul}, 4, 6},
      {{Kind::linear, attributes.real("scale", 1), attributes.real("mean", 0)}, 7, 7}};
  const std::vector<Instruction> scale_to_range = {{{Kind::linear, high - low, low}, 0, 0},
                                                   {{Kind::clip, low, std::nextafter(high, low)}, 1, 1}};
  const auto counter = make_counter(attributes);
  return make_function_kernel(Layout::any, Layout::any, [=, static_shape = attributes.dims("shape")](Call& call) {
    const Dims shape = uses_input_shape ? call.input(0).dims : static_shape;
    const auto draw = [&] { return generate_uniform(shape, counter->fetch_add(shape.product())); };
    const Tensor first = draw(), second = is_normal ? draw() : Tensor();
    call.output() = is_normal ? run_program(box_muller, {&first, &second}) : run_program(scale_to_range, {&first});
  });
}

KernelPtr make_multinomial(const Attributes& attributes) {
  const int64_t sample_count = attributes["sample_size"].integer();
  const DType dtype = parse_dtype(attributes["to"].text());
  return make_function_kernel(Layout::dense, Layout::dense, [=, counter = make_counter(attributes)](Call& call) {
    const Tensor logits = to_dense(cast(call.input(0), DType::f32));
    check(logits.rank() == 2 && logits.dims[1] > 0, "the input must have shape [batch, classes] with classes > 0; got ",
          logits.dims);
    const int64_t class_count = logits.dims[1];
    const Tensor result = Tensor::empty(DType::i64, {logits.dims[0], sample_count});
    const uint64_t start = counter->fetch_add(result.size());
    parallel_for(logits.dims[0], logits.size() * 4 + result.size() * 16, [&](int64_t begin, int64_t end) {
      const Scratch probabilities(class_count);
      std::vector<double> cumulative_sums(class_count);
      for (int64_t row = begin; row < end; ++row) {
        OPWELD_SIMD(compute_row_softmax)(probabilities.data(), logits.data<float>() + row * class_count, class_count,
                                         false);
        std::inclusive_scan(probabilities.data(), probabilities.data() + class_count, cumulative_sums.begin(),
                            std::plus<double>(), 0.0);
        check(cumulative_sums.back() > 0, "the probabilities of row ", row, " must have a positive sum; got ",
              cumulative_sums.back());
        for (int64_t index = row * sample_count; index < (row + 1) * sample_count; ++index) {
          const double draw = (generate_bits(start + index) >> 12) * 0x1p-52 * cumulative_sums.back();
          result.data<int64_t>()[index] =
              std::upper_bound(cumulative_sums.begin(), cumulative_sums.end() - 1, draw) - cumulative_sums.begin();
        }
      }
    });
    call.output() = cast(result, dtype);
  });
}

static const KernelFactory factories[] = {{"random", make_random}, {"multinomial", make_multinomial}};

}  // namespace opweld
