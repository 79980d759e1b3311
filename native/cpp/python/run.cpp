#include "python/run.h"

#include <pybind11/stl.h>

#include "python/gil.h"
#include "runtime/copy.h"
#include "runtime/profiler.h"
#include "runtime/request.h"

namespace opweld {
namespace {

bool has_overlap(const Tensor& a, const Tensor& b) {
  const auto get_address_range = [](const Tensor& tensor) {
    char *first = tensor.bytes, *last = tensor.bytes;
    for (int axis = 0; axis < tensor.rank(); ++axis)
      (tensor.strides[axis] < 0 ? first : last) +=
          (tensor.dims[axis] - 1) * tensor.strides[axis] * get_element_size(tensor.dtype);
    return std::pair(first, last + get_element_size(tensor.dtype));
  };
  if (!a.bytes || !b.bytes || a.size() == 0 || b.size() == 0) return false;
  const auto [a_start, a_end] = get_address_range(a);
  const auto [b_start, b_end] = get_address_range(b);
  return a_start < b_end && b_start < a_end;
}

// The inputs whose buffers the caller has also bound to outputs.
class InPlaceInputs {
 public:
  // If it is safe, gives such an input a storage, so that its last consumer may overwrite it.
  InPlaceInputs(const Plan& plan, const py::list& arrays, std::vector<Tensor>& inputs, py::handle in_place) {
    if (in_place.is_none()) return;
    for (const auto& [key, value] : in_place.cast<py::dict>()) {
      const size_t output = key.cast<size_t>(), index = value.cast<size_t>();
      Tensor& input = inputs.at(index);
      const auto is_alias = [&](const Tensor& other) { return &other != &input && has_overlap(other, input); };
      if (input.storage || !input.is_dense() || !arrays[index].cast<py::array>().writeable() ||
          !plan.can_write_in_place(output, index) || std::any_of(inputs.begin(), inputs.end(), is_alias))
        continue;
      by_output_[output] = {index, input};
      input.storage = {input.bytes, [](void*) {}};
    }
  }

  // Returns the index of the input that `result` has overwritten, if any.
  std::optional<size_t> find_aliased_input(size_t output, const Tensor& result) const {
    const auto found = by_output_.find(output);
    if (found == by_output_.end()) return {};
    const auto& [index, input] = found->second;
    if (result.bytes != input.bytes || result.dtype != input.dtype || result.dims != input.dims || !result.is_dense())
      return {};
    return index;
  }

 private:
  std::map<size_t, std::pair<size_t, Tensor>> by_output_;
};

// Whether no input, constant or other output shares its storage, which is not much larger than it.
bool has_exclusive_storage(const Tensor& output) {
  return output.is_dense() && output.is_reusable() &&
         can_retain_storage(output.storage, output.size() * get_element_size(output.dtype));
}

// Replaces each view with a dense copy. Views of the same rows, as after a Split, are copied in one pass over them.
void copy_output_views(const std::vector<Tensor*>& views) {
  constexpr int64_t kChunkSize = 65536;  // elements
  const auto shares_rows = [&](const Tensor* view) {
    const Tensor& first = *views[0];
    return view->rank() > 1 && !view->blocked && !view->is_dense() && view->storage == first.storage &&
           view->dims[0] == first.dims[0] && view->strides[0] == first.strides[0];
  };
  const bool use_one_pass = views.size() > 1 && std::all_of(views.begin(), views.end(), shares_rows) &&
                            views[0]->strides[0] > 1 && views[0]->strides[0] <= kChunkSize &&
                            views[0]->size() > kChunkSize;
  if (!use_one_pass) {
    for (Tensor* view : views) *view = copy_to_dense(*view, Lifetime::caller);
    return;
  }
  std::vector<Tensor> sources;
  for (Tensor* view : views)
    sources.push_back(std::exchange(*view, Tensor::empty(view->dtype, view->dims, Lifetime::caller)));
  const int64_t rows = sources[0].dims[0], row_stride = sources[0].strides[0];
  parallel_for(rows, rows * row_stride, [&](int64_t begin, int64_t end) {
    for (int64_t count; begin < end; begin += count) {
      count = std::min(kChunkSize / row_stride, end - begin);
      for (size_t index = 0; index < views.size(); ++index)
        copy_into(views[index]->sliced(0, begin, count), sources[index].sliced(0, begin, count));
    }
  });
}

// Returns a sequence, map or string array that shares no mutable state, and copies only the shared parts.
// `expiring_ref_count` counts the references to `value` that are about to be released.
py::object copy_if_shared(py::handle value, int expiring_ref_count) {
  const bool is_unique = value.ref_count() == expiring_ref_count;
  if (PyList_Check(value.ptr())) {
    py::list items(PyList_GET_SIZE(value.ptr()));
    for (size_t index = 0; index < items.size(); ++index)
      items[index] = copy_if_shared(PyList_GET_ITEM(value.ptr(), index), is_unique);
    return std::move(items);
  }
  const auto original = py::reinterpret_borrow<py::object>(value);
  if (PyDict_Check(value.ptr())) return is_unique ? original : value.attr("copy")();
  if (!py::isinstance<py::array>(value)) return py::module_::import("copy").attr("deepcopy")(value);
  const py::array array(original);
  return is_unique && array.owndata() && array.writeable() ? original : value.attr("copy")();
}

py::list convert_shapes(const std::vector<Dims>& shapes) {
  py::list items;
  for (const Dims& dims : shapes) items.append(std::vector<int64_t>(dims.begin(), dims.end()));
  return items;
}

py::dict convert_profile(const PlanProfile& profile) {
  using namespace py::literals;
  py::list steps;
  for (const StepProfile& step : profile.steps) {
    py::dict bodies;
    for (const PlanProfile& body : step.bodies) bodies[body.attribute.c_str()] = convert_profile(body);
    steps.append(py::dict("seconds"_a = step.seconds, "multiply_adds"_a = step.multiply_adds,
                          "output_shapes"_a = convert_shapes(step.output_shapes), "part_seconds"_a = step.part_seconds,
                          "bodies"_a = bodies));
  }
  return py::dict("run_count"_a = profile.run_count, "has_constant_shapes"_a = profile.has_constant_shapes,
                  "input_shapes"_a = convert_shapes(profile.input_shapes), "steps"_a = steps);
}

// Calls `execute` in a request and without the GIL.
py::list run_request(const Plan& plan, const py::list& inputs, int thread_count, py::handle stop_flag,
                     py::handle in_place, Callback<Call&> execute) {
  Call call;
  for (py::handle input : inputs) call.inputs.push_back(borrow_tensor(input));
  const InPlaceInputs in_place_inputs(plan, inputs, call.inputs, in_place);
  const py::buffer_info flag = stop_flag.is_none() ? py::buffer_info() : stop_flag.cast<py::buffer>().request();
  check(stop_flag.is_none() || flag.size > 0, "stop_flag must have at least 1 byte; got 0");
  try {
    py::gil_scoped_release released;
    const Request request(thread_count, static_cast<const char*>(flag.ptr));
    for (Tensor& input : call.inputs)
      if (input.bytes && reinterpret_cast<uintptr_t>(input.bytes) % get_element_size(input.dtype))
        input = copy_to_dense(input);
    execute(call);
    std::vector<Tensor*> views;
    for (size_t index = 0; index < call.outputs.size(); ++index)
      if (Tensor& output = call.outputs[index]; output.dtype != DType::object &&
                                                !in_place_inputs.find_aliased_input(index, output) &&
                                                !has_exclusive_storage(output))
        views.push_back(&output);
    copy_output_views(views);
    // The memory in use varies among concurrent requests, so only the timer ages it then.
    if (request.is_alone()) release_expired_memory();
  } catch (PythonException& exception) {
    throw std::move(exception.error);
  }
  py::list results;
  for (const Tensor& output : call.outputs) {
    const auto input_index = in_place_inputs.find_aliased_input(results.size(), output);
    const py::object result = input_index ? py::object(inputs[*input_index]) : to_python(output, true);
    // An unshared object has two references: the tensor and `result`.
    results.append(output.dtype == DType::object ? copy_if_shared(result, output.storage.use_count() == 1 ? 2 : 0)
                                                 : result);
  }
  return results;
}

}  // namespace

py::list run_plan(const Plan& plan, const py::list& inputs, int thread_count, py::handle stop_flag, py::handle in_place,
                  Batcher* batcher, Profile* profile) {
  return run_request(plan, inputs, thread_count, stop_flag, in_place, [&](Call& call) {
    Execution execution(plan, call);
    batcher ? batcher->run_execution(execution) : execution.run_to_end(profile);
  });
}

py::dict profile_plan(const Plan& plan, const py::list& inputs, int thread_count) {
  PlanProfile profile;
  run_request(plan, inputs, thread_count, py::none(), py::none(),
              [&](Call& call) { run_profiled(plan, call, profile); });
  return convert_profile(profile);
}

}  // namespace opweld
