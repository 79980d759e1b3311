#include "ops/control/control.h"

#include <chrono>
#include <limits>

#include "runtime/copy.h"
#include "runtime/plan.h"
#include "runtime/profiler.h"
#include "runtime/request.h"

namespace opweld {
namespace {

template <class T>
T read_scalar(const Tensor& tensor, const char* name) {
  check(tensor.size() == 1, name, " must have 1 element; got shape ", tensor.dims);
  return *tensor.data<T>();
}

template <class T>
Tensor make_scalar(T value) {
  const Tensor tensor = Tensor::empty(kDTypeOf<T>, {});
  *tensor.data<T>() = value;
  return tensor;
}

class InterruptTimer {
 public:
  void poll() {
    Request::run_checkpoint();
    if (Clock::now() - last_check_time_ < std::chrono::milliseconds(100)) return;
    check_interrupt();
    last_check_time_ = Clock::now();
  }

 private:
  using Clock = std::chrono::steady_clock;
  Clock::time_point last_check_time_ = Clock::now();
};

// Stacks the slices in one growing tensor, so that even small slices count against the memory limit.
class ScanOutput {
 public:
  void append_slice(const Tensor& slice) {
    check(!count_ || slice.dims == shape_, "a scan output must have the same shape in every iteration; expected ",
          shape_, ", got ", slice.dims);
    shape_ = slice.dims;
    if (!count_ || count_ == buffer_.dims[0]) {
      const Tensor grown = Tensor::empty(slice.dtype, Dims{std::max<int64_t>(1, 2 * count_)} + shape_);
      if (count_) copy_into(grown.sliced(0, 0, count_), buffer_);
      buffer_ = grown;
    }
    copy_into(reshape_tensor(buffer_.sliced(0, count_++, 1), shape_), slice);
  }

  Tensor get_stacked(const Tensor& empty) const { return count_ ? buffer_.sliced(0, 0, count_) : empty; }

 private:
  Tensor buffer_;
  Dims shape_;
  int64_t count_ = 0;
};

// A subgraph accepts any layout and any value type, including sequences.
class ControlKernel : public Kernel {
 public:
  Layout accepts(int) const override { return Layout::any; }
  bool accepts_objects() const override { return true; }
  BatchingTraits get_batching_traits() const override { return {BatchingTraits::Mode::isolated}; }
};

class If : public ControlKernel {
 public:
  explicit If(const Attributes& attributes)
      : then_(attributes["then_branch"].kernel()), else_(attributes["else_branch"].kernel()) {}

  void run(Call& call) const override {
    const Plan& branch = select_branch(call);
    run_body(branch, call, &branch == then_.get() ? "then_branch" : "else_branch");
  }

  BatchingTraits get_batching_traits() const override {
    return {BatchingTraits::Mode::branch,
            std::max(then_->get_batching_traits().weight_bytes, else_->get_batching_traits().weight_bytes)};
  }

  const Plan& select_branch(Call& call) const override {
    const bool condition = read_scalar<bool>(call.input(0), "the condition");
    call.inputs.erase(call.inputs.begin());
    return dynamic_cast<const Plan&>(condition ? *then_ : *else_);
  }

 private:
  KernelPtr then_, else_;
};

// The base of Loop and Scan: loop-carried values and scan outputs.
class LoopKernel : public ControlKernel {
 protected:
  using ScanOutputs = std::vector<ScanOutput>;

  explicit LoopKernel(const Attributes& attributes)
      : body_(attributes["body"].kernel()), carried_count_(attributes["carried"].integer()) {
    for (const Attribute& item : attributes["empty"].list())
      empty_outputs_.push_back(copy_to_dense(item.tensor(), Lifetime::session));
  }

  // The body's loop-carried outputs start at index `first_carried`. They are moved, so it may overwrite them.
  void run_iteration(Call& body_call, size_t first_carried, std::vector<Tensor>& carried,
                     ScanOutputs& scan_outputs) const {
    run_body(*body_, body_call, "body");
    check(body_call.outputs.size() == first_carried + carried_count_ + empty_outputs_.size(), "the body must have ",
          first_carried + carried_count_ + empty_outputs_.size(), " outputs; got ", body_call.outputs.size());
    auto output = std::make_move_iterator(body_call.outputs.begin() + first_carried);
    for (Tensor& value : carried) value = *output++;
    for (ScanOutput& scan_output : scan_outputs) scan_output.append_slice(*output++);
    body_call.inputs.clear();
  }

  std::vector<Tensor> move_carried_values(Call& call, size_t first) const {
    std::vector<Tensor> carried;
    for (size_t index = first; index < first + carried_count_; ++index) {
      call.input(index);
      carried.push_back(std::move(call.inputs[index]));
    }
    return carried;
  }

  KernelPtr body_;
  size_t carried_count_;
  std::vector<Tensor> empty_outputs_;
};

class Loop : public LoopKernel {
 public:
  explicit Loop(const Attributes& attributes) : LoopKernel(attributes) {}

  void run(Call& call) const override {
    const int64_t trip_count =
        call.has(0) ? read_scalar<int64_t>(call.input(0), "the trip count") : std::numeric_limits<int64_t>::max();
    Tensor condition = make_scalar(!call.has(1) || read_scalar<bool>(call.input(1), "the condition"));
    std::vector<Tensor> carried = move_carried_values(call, 2);
    ScanOutputs scan_outputs(empty_outputs_.size());
    Call body_call;
    InterruptTimer timer;
    for (int64_t iteration = 0; iteration < trip_count && read_scalar<bool>(condition, "the condition"); ++iteration) {
      body_call.inputs.push_back(make_scalar(iteration));
      body_call.inputs.push_back(reshape_tensor(condition, {}));
      std::move(carried.begin(), carried.end(), std::back_inserter(body_call.inputs));
      for (size_t index = 2 + carried_count_; index < call.inputs.size(); ++index)
        body_call.inputs.push_back(call.inputs[index]);
      timer.poll();
      run_iteration(body_call, 1, carried, scan_outputs);
      condition = std::move(body_call.outputs[0]);
    }
    call.outputs = std::move(carried);
    for (size_t index = 0; index < scan_outputs.size(); ++index)
      call.outputs.push_back(scan_outputs[index].get_stacked(empty_outputs_[index]));
  }
};

class Scan : public LoopKernel {
 public:
  explicit Scan(const Attributes& attributes) : LoopKernel(attributes) {
    for (const Attribute& item : attributes["inputs"].list()) input_axes_.push_back(item.dims());
    for (const Attribute& item : attributes["outputs"].list()) output_axes_.push_back(item.dims());
    check(!input_axes_.empty() && output_axes_.size() == empty_outputs_.size(), "expected at least 1 scan input and ",
          empty_outputs_.size(), " scan output axes; got ", input_axes_.size(), " and ", output_axes_.size());
  }

  void run(Call& call) const override {
    std::vector<Tensor> carried = move_carried_values(call, 0), scan_inputs;
    for (const Dims& axis_and_direction : input_axes_) {
      const Tensor input = to_strided(call.input(carried_count_ + scan_inputs.size()));
      Dims order = make_identity_order(input.rank());
      const auto axis = order.begin() + normalize_axis(axis_and_direction[0], input.rank());
      std::rotate(order.begin(), axis, axis + 1);
      scan_inputs.push_back(apply_direction(input.transposed(order), axis_and_direction));
      check(scan_inputs.back().dims[0] == scan_inputs[0].dims[0], "all scan inputs must have length ",
            scan_inputs[0].dims[0], "; got ", scan_inputs.back().dims[0]);
    }
    ScanOutputs scan_outputs(empty_outputs_.size());
    Call body_call;
    InterruptTimer timer;
    for (int64_t iteration = 0; iteration < scan_inputs[0].dims[0]; ++iteration) {
      std::move(carried.begin(), carried.end(), std::back_inserter(body_call.inputs));
      for (const Tensor& input : scan_inputs)
        body_call.inputs.push_back(reshape_tensor(input.sliced(0, iteration, 1), input.dims.slice(1, input.rank())));
      body_call.inputs.insert(body_call.inputs.end(), call.inputs.begin() + carried_count_ + scan_inputs.size(),
                              call.inputs.end());
      timer.poll();
      run_iteration(body_call, 0, carried, scan_outputs);
    }
    call.outputs = std::move(carried);
    for (size_t index = 0; index < scan_outputs.size(); ++index) {
      const Tensor result =
          apply_direction(scan_outputs[index].get_stacked(empty_outputs_[index]), output_axes_[index]);
      Dims order = make_identity_order(result.rank());
      std::rotate(order.begin(), order.begin() + 1,
                  order.begin() + normalize_axis(output_axes_[index][0], result.rank()) + 1);
      call.outputs.push_back(result.transposed(order));
    }
  }

 private:
  static Tensor apply_direction(const Tensor& tensor, const Dims& axis_and_direction) {
    return axis_and_direction[1] ? tensor.sliced(0, tensor.dims[0] - 1, tensor.dims[0], -1) : tensor;
  }

  std::vector<Dims> input_axes_, output_axes_;
};

}  // namespace

KernelPtr make_if(const Attributes& attributes) { return std::make_shared<If>(attributes); }
KernelPtr make_loop(const Attributes& attributes) { return std::make_shared<Loop>(attributes); }
KernelPtr make_scan(const Attributes& attributes) { return std::make_shared<Scan>(attributes); }

static const KernelFactory factories[] = {{"if", make_if}, {"loop", make_loop}, {"scan", make_scan}};

}  // namespace opweld
