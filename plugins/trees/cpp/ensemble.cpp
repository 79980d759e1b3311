#include "ensemble.h"

#include <algorithm>
#include <cstdio>

namespace trees {
namespace {

constexpr int64_t kCacheLine = 64;
constexpr double kMinParallelGainCycles = 15000, kCyclesPerScore = 10;
constexpr double kCacheMissFactor = 3;  // with few rows, the nodes of a large ensemble miss the cache

int64_t divide_up(int64_t count, int64_t divisor) { return (count + divisor - 1) / divisor; }
int64_t round_up(int64_t count, int64_t multiple) { return divide_up(count, multiple) * multiple; }

const Ukernels& select_ukernels([[maybe_unused]] const opweld_call& call) {
#ifdef TREES_X86
  if (call.instruction_set == OPWELD_ISA_AVX512) return avx512_ukernels;
  if (call.instruction_set == OPWELD_ISA_AVX2) return avx2_ukernels;
#endif
  return baseline_ukernels;
}

// Calls body(task, thread).
template <class Body>
int run_tasks(opweld_call* call, int64_t count, int64_t threads, Body body) {
  if (threads == 1) {
    for (int64_t task = 0; task < count; ++task) body(task, 0);
    return OPWELD_OK;
  }
  const auto run = [](void* context, int64_t task, int32_t thread) { (*static_cast<Body*>(context))(task, thread); };
  return call->parallel_tasks(call, count, INT32_MAX, run, &body);
}

template <class Real, class Score>
class TypedEnsemble : public Ensemble {
 public:
  TypedEnsemble(const Forest<Real>& forest, Leaves leaves, Scoring scoring)
      : leaves_(std::move(leaves)),
        scoring_(std::move(scoring)),
        traversal_(forest, leaves_),
        evaluator_(BottomUpEvaluator<Real>::try_build(forest, traversal_, leaves_)),
        target_count_(scoring_.base.size()) {
    for (const Split& split : forest.splits)
      min_feature_count_ = std::max(min_feature_count_, split.feature + int64_t{1});
    abi_version = OPWELD_ABI_VERSION;
    state = this;
    run = [](const void* self, opweld_call* call) {
      return static_cast<const TypedEnsemble*>(self)->run_request(call);
    };
  }

 private:
  struct Request {
    opweld_call* call;
    Tile<Real> input;
    int64_t* labels;
    Score* scores;
  };

  int run_request(opweld_call* call) const {
    const opweld_tensor& x = call->inputs[0];
    const int64_t rows = x.rank == 2 ? x.dims[0] : 1, columns = x.rank ? x.dims[x.rank - 1] : 0,
                  shape[] = {rows, target_count_};
    if (x.rank > 2 || columns < min_feature_count_) {
      char message[144];
      std::snprintf(message, sizeof message,
                    "the input must be a vector or a matrix with at least %ld features; got rank %d with %ld",
                    min_feature_count_, x.rank, columns);
      return call->fail(call, message);
    }
    const bool is_classifier = !scoring_.labels.empty();
    void* labels = is_classifier ? call->new_output(call, 0, OPWELD_INT64, 1, shape) : nullptr;
    void* scores =
        call->new_output(call, is_classifier, sizeof(Score) == 4 ? OPWELD_FLOAT32 : OPWELD_FLOAT64, 2, shape);
    if (!scores || (is_classifier && !labels)) return OPWELD_FAILED;
    if (!rows) return OPWELD_OK;
    const Request request{call,
                          {static_cast<const Real*>(x.data), rows, columns},
                          static_cast<int64_t*>(labels),
                          static_cast<Score*>(scores)};
    const int64_t threads = call->thread_count;
    const bool has_few_rows = rows < std::min(threads, kTileRows);
    const double serial_cycles = estimate_cycles(rows, *call) *
                                 (has_few_rows && !traversal_.fits_in_cache() ? kCacheMissFactor : 1),
                 parallel_cycles =
                     has_few_rows ? serial_cycles / threads : estimate_cycles(divide_up(rows, threads), *call);
    if (serial_cycles - parallel_cycles < kMinParallelGainCycles) return run_row_tiles(request, 1);
    return has_few_rows ? run_tree_partitions(request, threads) : run_row_tiles(request, threads);
  }

  bool is_bottom_up_profitable(int64_t rows, const opweld_call& call) const {
    return evaluator_ && evaluator_->estimate_cycles(rows, select_ukernels(call)) < rows * traversal_.cycles_per_row();
  }

  double estimate_cycles(int64_t rows, const opweld_call& call) const {
    const double search_cycles = is_bottom_up_profitable(rows, call)
                                     ? evaluator_->estimate_cycles(rows, select_ukernels(call))
                                     : rows * traversal_.cycles_per_row();
    return search_cycles + rows * target_count_ * kCyclesPerScore;
  }

  int run_row_tiles(const Request& request, int64_t threads) const {
    const Tile<Real> input = request.input;
    const Ukernels& ukernels = select_ukernels(*request.call);
    int64_t tile_rows = std::min(divide_up(input.rows, threads), kTileRows);
    if (tile_rows > ukernels.width) tile_rows = round_up(tile_rows, ukernels.width);
    const bool is_bottom_up = is_bottom_up_profitable(tile_rows, *request.call);
    const int64_t sum_bytes = round_up(tile_rows * leaves_.sums_per_row() * sizeof(double), kCacheLine);
    const int64_t bytes = sum_bytes + (is_bottom_up ? evaluator_->scratch_bytes() : 0);
    alignas(kCacheLine) uint8_t stack_scratch[8 * kCacheLine];  // avoids an allocation for small requests
    void* scratch = threads * bytes <= int64_t{sizeof stack_scratch}
                        ? stack_scratch
                        : request.call->scratch(request.call, threads * bytes);
    if (!scratch) return OPWELD_FAILED;
    return run_tasks(request.call, divide_up(input.rows, tile_rows), threads, [&](int64_t task, int32_t thread) {
      const int64_t first = task * tile_rows;
      const Tile<Real> tile{input.data + first * input.row_stride, std::min(tile_rows, input.rows - first),
                            input.row_stride};
      uint8_t* thread_scratch = static_cast<uint8_t*>(scratch) + thread * bytes;
      const Sums sums =
          leaves_.init_sums(thread_scratch, tile.rows, is_bottom_up && evaluator_->is_target_major(), ukernels);
      if (is_bottom_up) {
        evaluator_->run_tile(tile, ukernels, thread_scratch + sum_bytes, sums);
      } else {
        traversal_.run_tile(tile, leaves_, sums);
      }
      write_scores(request, first, sums);
    });
  }

  int run_tree_partitions(const Request& request, int64_t threads) const {
    opweld_call* const call = request.call;
    const int64_t rows = request.input.rows, trees = traversal_.tree_count();
    auto* results = static_cast<Cursor*>(
        call->scratch(call, rows * (trees * sizeof(Cursor) + leaves_.sums_per_row() * sizeof(double))));
    if (!results) return OPWELD_FAILED;
    const int status = run_tasks(call, threads, threads, [&](int64_t part, int32_t) {
      const int64_t first = trees * part / threads;
      traversal_.find_leaves(request.input, first, trees * (part + 1) / threads, results + first * rows);
    });
    if (status != OPWELD_OK) return status;
    const Sums sums = leaves_.init_sums(results + rows * trees, rows, false, select_ukernels(*call));
    leaves_.add_weights(results, rows * trees, sums);
    write_scores(request, 0, sums);
    return OPWELD_OK;
  }

  void write_scores(const Request& request, int64_t first, Sums sums) const {
    if (sums.data_f32 && !request.labels && scoring_.transform == Transform::none) {
      for (int64_t row = 0; row < sums.rows; ++row)
        request.scores[first + row] = sums.data_f32[row] * scoring_.scale + scoring_.base[0];
      return;
    }
    for (int64_t row = 0; row < sums.rows; ++row) {
      const double sum_f64 = sums.data_f32 ? sums.data_f32[row] : 0;
      const int64_t top_class =
          scoring_.write_scores(sums.data_f32 ? &sum_f64 : sums.data + row * sums.row_stride, sums.target_stride,
                                !leaves_.are_summed(), request.scores + (first + row) * target_count_);
      if (request.labels) request.labels[first + row] = scoring_.labels[top_class];
    }
  }

  Leaves leaves_;
  Scoring scoring_;
  Traversal<Real> traversal_;
  std::optional<BottomUpEvaluator<Real>> evaluator_;
  int64_t target_count_, min_feature_count_ = 1;  // a cursor at a leaf reads feature 0
};

template <class Real, class Score>
std::unique_ptr<Ensemble> make_typed_ensemble(const Nodes& nodes, const Weights& weights, Scoring& scoring) {
  return std::make_unique<TypedEnsemble<Real, Score>>(Forest<Real>(nodes), Leaves(weights), std::move(scoring));
}

}  // namespace

std::unique_ptr<Ensemble> Ensemble::create_ensemble(const Nodes& nodes, const Weights& weights, Scoring scoring,
                                                    bool has_f64_scores) {
  if (!weights.is_f64) return make_typed_ensemble<float, float>(nodes, weights, scoring);
  if (has_f64_scores) return make_typed_ensemble<double, double>(nodes, weights, scoring);
  return make_typed_ensemble<double, float>(nodes, weights, scoring);
}

}  // namespace trees
