// The kernel interface, and the factories that build kernels from recipes.
#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "runtime/tensor.h"
#include "runtime/weight_prefetcher.h"

namespace opweld {

// One run of one step. The call owns each input whose last consumer it is: see Tensor::is_reusable.
struct Call {
  std::vector<Tensor> inputs, outputs;
  int64_t multiply_adds = 0;  // for profiles, from a kernel whose shapes do not tell how many there are

  bool has(size_t index) const { return index < inputs.size() && inputs[index]; }
  const Tensor& input(size_t index) const {
    check(has(index), "input ", index, " is missing");
    return inputs[index];
  }
  const Tensor& optional(size_t index) const;
  Tensor& output() { return outputs.at(0); }
};

// The most general layout that a kernel reads; the executor copies an input that has another.
enum class Layout { dense, strided, any };

// How a step runs in a batch of concurrent requests: see batcher.h.
struct BatchingTraits {
  enum class Mode {
    per_request,  // once for each request, on any thread
    // Once for the rows of all requests. The first `row_axis_count` axes of input 0 and of each output are rows, which
    // are independent. Each other input is broadcast to those axes plus one.
    row_wise,
    branch,    // its steps are those of the plan that select_branch returns
    isolated,  // on the request's own thread, because its duration is unbounded
  };

  Mode mode = Mode::per_request;
  int64_t weight_bytes = 0;  // that its row-wise steps read
  int row_axis_count = 0;    // -1 for all axes but the last
};

class Plan;

// Built once, then run from any number of threads on any shapes.
class Kernel {
 public:
  virtual ~Kernel() = default;
  virtual void run(Call& call) const = 0;
  virtual Layout accepts(int /*input*/) const { return Layout::dense; }
  // Whether it takes strings, sequences and the like.
  virtual bool accepts_objects() const { return false; }
  // For `explain`: the method that it chose when it was built, if it has several.
  virtual std::string variant() const { return {}; }
  // For workers that are idle before this step.
  virtual const WeightPrefetcher* get_weight_prefetcher() const { return nullptr; }
  virtual BatchingTraits get_batching_traits() const { return {}; }
  // For Mode::branch: returns the plan to run, and leaves that plan's inputs in `call`.
  virtual const Plan& select_branch(Call& /*call*/) const { fail("the kernel has no branches"); }
};

using KernelPtr = std::shared_ptr<const Kernel>;

// Converts the inputs to what the kernel accepts, and runs it.
void invoke_kernel(const Kernel& kernel, Call& call);

// A value from a recipe. A tensor is borrowed from Python: a kernel copies what it keeps.
struct Attribute {
  using List = std::vector<Attribute>;
  using Value = std::variant<int64_t, double, std::string, Tensor, KernelPtr, List>;
  Value value;

  [[noreturn]] void raise_type_error(size_t expected_index) const;
  template <class T>
  const T& as() const {
    if (!std::holds_alternative<T>(value)) raise_type_error(Value(T{}).index());
    return std::get<T>(value);
  }
  int64_t integer() const { return as<int64_t>(); }
  float real() const { return std::holds_alternative<int64_t>(value) ? integer() : as<double>(); }
  const std::string& text() const { return as<std::string>(); }
  const Tensor& tensor() const { return as<Tensor>(); }
  const KernelPtr& kernel() const { return as<KernelPtr>(); }
  const List& list() const { return as<List>(); }
  Dims dims() const;
};

class Attributes {
 public:
  std::map<std::string, Attribute> items;
  mutable std::set<std::string> read_keys = {};  // a key that the factory does not read is an error in the recipe

  bool has(const std::string& name) const { return read_keys.insert(name), items.count(name); }
  const Attribute& operator[](const std::string& name) const;
  int64_t integer(const std::string& name, int64_t default_value) const;
  float real(const std::string& name, float default_value) const;
  Dims dims(const std::string& name) const;  // empty if absent
  // A dense copy that the kernel owns, or an omitted tensor if the key is absent.
  Tensor copy_tensor(const std::string& name) const;
};

// A static instance registers a function that builds the kernels of a recipe family.
struct KernelFactory {
  using Function = KernelPtr (*)(const Attributes&);
  KernelFactory(const std::string& name, Function function);
};

KernelPtr make_kernel(const std::string& family, const Attributes& attributes);

// A kernel from a function of the call. `first` is the layout of input 0, and `rest` that of the others.
template <class Function>
KernelPtr make_function_kernel(Layout first, Layout rest, Function function, std::string variant = {},
                               BatchingTraits batching = {}) {
  struct FunctionKernel : Kernel {
    Layout first, rest;
    Function function;
    std::string variant_name;
    BatchingTraits batching;
    FunctionKernel(Layout first, Layout rest, Function function, std::string variant_name, BatchingTraits batching)
        : first(first),
          rest(rest),
          function(std::move(function)),
          variant_name(std::move(variant_name)),
          batching(batching) {}
    void run(Call& call) const override { function(call); }
    Layout accepts(int input) const override { return input == 0 ? first : rest; }
    std::string variant() const override { return variant_name; }
    BatchingTraits get_batching_traits() const override { return batching; }
  };
  return std::make_shared<FunctionKernel>(first, rest, std::move(function), std::move(variant), batching);
}

}  // namespace opweld
