#include "svm.h"

#include <cstdio>

#include "kernel_functions.h"

namespace ml {
namespace {

constexpr int64_t kTileRows = 16, kMultiplyAddsPerWorkUnit = 16;

// Class probabilities by pairwise coupling, method 2 of Wu, Lin and Weng (2004). The initial value and the stopping
// criterion are LIBSVM's, since they affect the result. pair_probabilities[i, j] is P(i | i or j).
void compute_class_probabilities(int64_t class_count, const double* pair_probabilities, double* scratch,
                                 float* result) {
  constexpr int kMaxIterations = 100;
  double *const p = scratch, *const gradient = p + class_count, *const q = gradient + class_count;
  for (int64_t i = 0; i < class_count; ++i) {
    double diagonal = 0;
    for (int64_t j = 0; j < class_count; ++j) {
      if (j == i) continue;
      const double reverse = pair_probabilities[j * class_count + i];
      diagonal += reverse * reverse;
      q[i * class_count + j] = -reverse * pair_probabilities[i * class_count + j];
    }
    q[i * class_count + i] = diagonal;
    p[i] = 1.0 / class_count;
  }
  for (int iteration = 0; iteration < kMaxIterations; ++iteration) {
    double objective = 0, error = 0;
    for (int64_t i = 0; i < class_count; ++i) {
      gradient[i] = 0;
      for (int64_t j = 0; j < class_count; ++j) gradient[i] += q[i * class_count + j] * p[j];
      objective += p[i] * gradient[i];
    }
    for (int64_t i = 0; i < class_count; ++i) error = std::max(error, std::abs(gradient[i] - objective));
    if (error < 0.005 / class_count && !std::isnan(objective)) break;
    for (int64_t i = 0; i < class_count; ++i) {
      const double* row = q + i * class_count;
      const double step = (objective - gradient[i]) / row[i], scale = 1 / (1 + step);
      p[i] += step;
      objective = (objective + step * (step * row[i] + 2 * gradient[i])) * scale * scale;
      for (int64_t j = 0; j < class_count; ++j) {
        gradient[j] = (gradient[j] + step * row[j]) * scale;
        p[j] *= scale;
      }
    }
  }
  std::copy_n(p, class_count, result);
}

class Svm : public Kernel {
 public:
  explicit Svm(SvmParameters parameters)
      : parameters_(std::move(parameters)),
        class_count_(parameters_.class_starts.size() - 1),
        pair_count_(class_count_ * (class_count_ - 1) / 2),
        vector_count_(parameters_.class_starts.back()),
        stride_((vector_count_ + kPanelWidth - 1) / kPanelWidth * kPanelWidth),
        score_count_(parameters_.labels.empty()                         ? 1
                     : class_count_ == 2 || !parameters_.prob_a.empty() ? class_count_
                                                                        : pair_count_),
        panels_(stride_ * parameters_.feature_count) {
    const int64_t feature_count = parameters_.feature_count;
    const std::vector<float> vectors = std::move(parameters_.vectors);
    for (int64_t vector = 0; vector < vector_count_; ++vector)
      for (int64_t feature = 0; feature < feature_count; ++feature)
        panels_[(vector / kPanelWidth * feature_count + feature) * kPanelWidth + vector % kPanelWidth] =
            vectors[vector * feature_count + feature];
  }

 private:
  struct Request {
    const Svm& svm;
    const float* x;
    int64_t rows;
    int64_t* labels;
    float* scores;
    double* scratch;
    int64_t scratch_stride;
  };

  int run_request(opweld_call* call) const override {
    const opweld_tensor& x = call->inputs[0];
    if ((x.rank != 1 && x.rank != 2) || x.dims[x.rank - 1] != parameters_.feature_count) {
      char message[128];
      std::snprintf(message, sizeof message,
                    "the input must be a vector or a matrix of %ld features; got rank %d with %ld",
                    parameters_.feature_count, x.rank, x.rank ? x.dims[x.rank - 1] : 0);
      return call->fail(call, message);
    }
    const int64_t rows = x.rank == 1 ? 1 : x.dims[0], shape[] = {rows, score_count_};
    const bool is_classifier = !parameters_.labels.empty();
    auto* labels = static_cast<int64_t*>(is_classifier ? call->new_output(call, 0, OPWELD_INT64, 1, shape) : nullptr);
    auto* scores = static_cast<float*>(call->new_output(call, is_classifier, OPWELD_FLOAT32, 2, shape));
    // Per thread, on separate cache lines: decision values, scratch for write_scores, and kernel values as floats.
    const int64_t stride = (get_scratch_doubles() + 7) / 8 * 8 + std::min(rows, kTileRows) * stride_ / 2;
    const int64_t tiles = (rows + kTileRows - 1) / kTileRows, threads = tiles > 1 ? call->thread_count : 1;
    auto* scratch = static_cast<double*>(call->scratch(call, threads * stride * sizeof(double)));
    if (!scores || !scratch || (is_classifier && !labels)) return OPWELD_FAILED;
    Request request{*this, static_cast<const float*>(x.data), rows, labels, scores, scratch, stride};
    const int64_t work =
        rows * (stride_ * (parameters_.feature_count / kMultiplyAddsPerWorkUnit + class_count_) + 50 * pair_count_);
    return call->parallel_tasks(call, tiles, tiles > 1 ? work : 0, select_tile_function(*call), &request);
  }

  int64_t get_scratch_doubles() const { return pair_count_ + 2 * class_count_ * (class_count_ + 1); }

  template <int kLanes>
  [[gnu::always_inline]] static inline void run_tile(void* context, int64_t tile, int32_t thread) {
    const Request& request = *static_cast<const Request*>(context);
    const Svm& svm = request.svm;
    const SvmParameters& parameters = svm.parameters_;
    const int64_t first = tile * kTileRows, rows = std::min(kTileRows, request.rows - first);
    double* const decisions = request.scratch + thread * request.scratch_stride;
    float* const tile_values = reinterpret_cast<float*>(decisions + (svm.get_scratch_doubles() + 7) / 8 * 8);
    compute_kernel_values<kLanes>(parameters, svm.panels_.data(), request.x + first * parameters.feature_count, rows,
                                  tile_values, svm.stride_);
    for (int64_t row = 0; row < rows; ++row) {
      const float* row_values = tile_values + row * svm.stride_;
      for (int64_t i = 0, pair = 0; i < svm.class_count_; ++i)
        for (int64_t j = i + 1; j < svm.class_count_; ++j, ++pair)
          decisions[pair] =
              svm.sum_class_terms(row_values, i, j - 1) + svm.sum_class_terms(row_values, j, i) + parameters.rho[pair];
      const int64_t top_class = svm.write_scores(decisions, request.scores + (first + row) * svm.score_count_);
      if (request.labels) request.labels[first + row] = parameters.labels[top_class];
    }
  }

  // The terms that one class's support vectors contribute to the decision value of one class pair.
  [[gnu::always_inline]] inline double sum_class_terms(const float* kernel_values, int64_t class_index,
                                                       int64_t coefficient_row) const {
    const float* coefficients = parameters_.coefficients.data() + coefficient_row * vector_count_;
    const int64_t begin = parameters_.class_starts[class_index], end = parameters_.class_starts[class_index + 1];
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t vector = begin; vector < end; ++vector) sum += double(coefficients[vector]) * kernel_values[vector];
    return sum;
  }

  // Writes a row's scores, and returns the class with the most votes. Scratch memory follows `decisions`.
  int64_t write_scores(double* decisions, float* scores) const {
    if (parameters_.labels.empty()) {
      *scores = !parameters_.is_one_class ? *decisions : *decisions > 0 ? 1 : -1;
      return 0;
    }
    double* const pair_probabilities = decisions + pair_count_;
    double* const votes = pair_probabilities + class_count_ * class_count_;
    std::fill_n(votes, class_count_, 0);
    for (int64_t i = 0, pair = 0; i < class_count_; ++i)
      for (int64_t j = i + 1; j < class_count_; ++j, ++pair) {
        const bool first_wins = decisions[pair] > 0;
        votes[i] += first_wins;
        votes[j] += !first_wins;
        if (parameters_.prob_a.empty()) continue;
        const float exponent = decisions[pair] * parameters_.prob_a[pair] + parameters_.prob_b[pair];
        pair_probabilities[i * class_count_ + j] = std::clamp(1 / (1.0 + std::exp(exponent)), 1e-7, 1 - 1e-7);
        pair_probabilities[j * class_count_ + i] = 1 - pair_probabilities[i * class_count_ + j];
      }
    const int64_t top_class = std::max_element(votes, votes + class_count_) - votes;
    if (!parameters_.prob_a.empty()) {
      compute_class_probabilities(class_count_, pair_probabilities, votes, scores);
    } else if (class_count_ == 2) {
      scores[0] = -*decisions;
      scores[1] = *decisions;
    } else {
      std::copy_n(decisions, pair_count_, scores);
    }
    return top_class;
  }

  using TileFunction = void (*)(void*, int64_t, int32_t);

#ifdef __x86_64__
  [[gnu::target("avx2,fma")]] static void run_avx2(void* context, int64_t tile, int32_t thread) {
    run_tile<8>(context, tile, thread);
  }
  [[gnu::target("avx512f,avx512dq,avx512vl,fma")]] static void run_avx512(void* context, int64_t tile, int32_t thread) {
    run_tile<16>(context, tile, thread);
  }
#endif

  static TileFunction select_tile_function([[maybe_unused]] const opweld_call& call) {
#ifdef __x86_64__
    if (call.instruction_set == OPWELD_ISA_AVX512) return run_avx512;
    if (call.instruction_set == OPWELD_ISA_AVX2) return run_avx2;
#endif
    return [](void* context, int64_t tile, int32_t thread) { run_tile<4>(context, tile, thread); };
  }

  SvmParameters parameters_;
  int64_t class_count_, pair_count_, vector_count_, stride_, score_count_;
  std::vector<float> panels_;
};

}  // namespace

std::unique_ptr<Kernel> make_svm(SvmParameters parameters) { return std::make_unique<Svm>(std::move(parameters)); }

}  // namespace ml
