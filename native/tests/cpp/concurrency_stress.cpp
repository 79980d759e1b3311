// Runs the thread pool and the batcher under concurrent callers. test_thread_sanitizer.py builds it without Python.
#include <cstdio>
#include <random>
#include <thread>

#include "runtime/batcher.h"
#include "runtime/parallel.h"
#include "runtime/request.h"

namespace opweld {
namespace {

constexpr int64_t kColumnCount = 24, kLayerCount = 6, kLargeWork = 1 << 18;
constexpr int kCallerCount = 12, kRequestsPerCaller = 150, kSessionThreadCount = 4;

// y = x + the second input, with the traits of a layer that has large weights.
class RowWiseAdd : public Kernel, public WeightPrefetcher {
 public:
  RowWiseAdd() : weights_(1 << 16) {
    for (size_t offset = 0; offset < weights_.size(); offset += 4096) panel_addresses_.push_back(&weights_[offset]);
  }
  const WeightPrefetcher* get_weight_prefetcher() const override { return this; }
  BatchingTraits get_batching_traits() const override { return {BatchingTraits::Mode::row_wise, 1 << 20, 1}; }

  void run(Call& call) const override {
    const Tensor &x = call.input(0), &addend = call.input(1);
    const Tensor y = call.output() = Tensor::empty(DType::f32, x.dims);
    parallel_for(x.size(), kLargeWork, [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index)
        y.data<float>()[index] = x.data<float>()[index] + addend.data<float>()[index];
    });
  }

 private:
  std::vector<char> weights_;
};

// Copies its input, and rejects negative values from inside a parallel loop.
void copy_non_negative(Call& call) {
  const Tensor& x = call.input(0);
  const Tensor y = call.output() = Tensor::empty(DType::f32, x.dims);
  parallel_tasks(x.dims[0], kLargeWork / 4, [&](int64_t row, int) {
    check(x.data<float>()[row * kColumnCount] >= 0, "negative input");
    std::copy_n(x.data<float>() + row * kColumnCount, kColumnCount, y.data<float>() + row * kColumnCount);
  });
}

// Computes (kLayerCount + 1) * x.
Plan make_plan() {
  std::vector<Plan::Step> steps;
  for (int slot = 0; slot < 2 * kLayerCount; slot += 2) {
    steps.push_back({std::make_shared<RowWiseAdd>(), {slot, 0}, {slot + 1}, "add"});
    steps.push_back(
        {make_function_kernel(Layout::dense, Layout::dense, copy_non_negative), {slot + 1}, {slot + 2}, "copy"});
  }
  return Plan(2 * kLayerCount + 1, {0}, {2 * kLayerCount}, {}, std::move(steps));
}

// Returns whether the request gave the expected output or error.
bool run_request(const Plan& plan, Batcher& batcher, std::mt19937& random) {
  const int64_t row_count = random() % 10 == 0 ? 100 : 1 + random() % 9;
  const float value = random() % 10 == 0 ? -1.0f : float(random() % 1000);
  const char stop_flag = random() % 20 == 0;
  const Request request(kSessionThreadCount, &stop_flag);
  Call call{{Tensor::empty(DType::f32, {row_count, kColumnCount})}};
  std::fill_n(call.inputs[0].data<float>(), row_count * kColumnCount, value);
  try {
    Execution execution(plan, call);
    batcher.run_execution(execution);
  } catch (const Error&) {
    return value < 0 || stop_flag;
  }
  const float* const y = call.output().data<float>();
  return value >= 0 && !stop_flag &&
         std::count(y, y + call.output().size(), (kLayerCount + 1) * value) == row_count * kColumnCount;
}

// Returns the number of failures.
int run_callers(int caller_count, int core_count, bool allows_spinning) {
  configure_thread_pool({core_count, {}, allows_spinning});
  const Plan plan = make_plan();
  Batcher batcher(plan);
  std::atomic<int> failure_count = 0;
  std::vector<std::thread> callers;
  for (int seed = 0; seed < caller_count; ++seed)
    callers.emplace_back([&, seed] {
      std::mt19937 random(seed);
      for (int index = 0; index < kRequestsPerCaller; ++index) failure_count += !run_request(plan, batcher, random);
    });
  for (std::thread& caller : callers) caller.join();
  std::printf("%d %d %ld\n", caller_count, failure_count.load(), batcher.merged_request_count());
  return failure_count;
}

}  // namespace
}  // namespace opweld

int main() {
  int failure_count = 0;
  for (const bool allows_spinning : {true, false})
    for (const int caller_count : {1, 2, opweld::kCallerCount})
      failure_count += opweld::run_callers(caller_count, 4, allows_spinning);
  return failure_count > 0;
}
