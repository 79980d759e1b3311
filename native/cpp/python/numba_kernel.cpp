#include "python/numba_kernel.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <atomic>

#include "opweld_kernel.h"
#include "python/expected_output.h"
#include "runtime/dims.h"

namespace opweld {
namespace {

namespace py = pybind11;

// For each array that is not omitted, in the order of the function's parameters: its address, and then its dims.
using Descriptors = std::vector<int64_t>;
// Returns null, or a new reference to the exception that the function raised. A shape function writes `results`.
using EntryPoint = PyObject* (*)(const int64_t* descriptors, int64_t begin, int64_t end, int64_t* results);
using InputType = std::pair<int32_t, int32_t>;                     // dtype and rank
using OutputType = std::pair<int32_t, std::vector<ExpectedSize>>;  // dtype and shape

struct NumbaKernel {
  opweld_kernel kernel;
  py::object owner;  // of the machine code and of the arguments' memory
  EntryPoint body, shape_function;
  std::vector<InputType> inputs;
  std::vector<OutputType> outputs;
  Descriptors arguments;
  int parallel_axes;
  double work_per_element;
  bool is_channels_last;

  bool should_permute(int rank) const { return is_channels_last && rank >= 3; }
};

struct LoopArgs {
  EntryPoint body;
  const int64_t* descriptors;
  std::atomic<PyObject*> exception = nullptr;  // the first one
};

void run_chunk(void* context, int64_t begin, int64_t end) {
  LoopArgs& args = *static_cast<LoopArgs*>(context);
  if (args.exception) return;
  PyObject* const exception = args.body(args.descriptors, begin, end, nullptr);
  if (PyObject* none = nullptr; !exception || args.exception.compare_exchange_strong(none, exception)) return;
  const py::gil_scoped_acquire gil;
  Py_DECREF(exception);
}

// Takes over the reference to `exception`.
int fail_with_exception(opweld_call* call, PyObject* exception) {
  const py::gil_scoped_acquire gil;
  return call->fail(call, py::repr(py::reinterpret_steal<py::object>(exception)).cast<std::string>().c_str());
}

// Returns the number of elements.
int64_t append_descriptor(const NumbaKernel& kernel, Descriptors& descriptors, const void* data, const int64_t* dims,
                          int rank) {
  descriptors.push_back(reinterpret_cast<intptr_t>(data));
  const auto first = descriptors.insert(descriptors.end(), dims, dims + rank);
  if (kernel.should_permute(rank)) std::rotate(first + 1, first + 2, descriptors.end());
  return Dims(dims, dims + rank).product();
}

int run_numba_kernel(const void* state, opweld_call* call) {
  const NumbaKernel& kernel = *static_cast<const NumbaKernel*>(state);
  Descriptors descriptors;
  double element_count = 0;
  for (int index = 0; index < call->input_count; ++index) {
    const opweld_tensor& x = call->inputs[index];
    if (const auto [dtype, rank] = kernel.inputs.at(index); x.dtype != dtype || x.rank != rank) {
      std::ostringstream message;
      message << "input " << index << " must have ONNX element type " << dtype << " and rank " << rank << "; got type "
              << x.dtype << " and rank " << x.rank;
      return call->fail(call, message.str().c_str());
    }
    if (x.dtype == OPWELD_OMITTED) continue;
    const void* data = kernel.is_channels_last ? call->get_channels_last_input(call, index) : x.data;
    if (kernel.is_channels_last && !data) return OPWELD_FAILED;
    element_count += append_descriptor(kernel, descriptors, data, x.dims, x.rank);
  }

  std::vector<int64_t> output_dims;
  for (const auto& [dtype, shape] : kernel.outputs)
    for (const ExpectedSize& size : shape)
      output_dims.push_back(
          resolve_expected_size(size, [&](int input, int axis) { return call->inputs[input].dims[axis]; }).value_or(0));
  if (kernel.shape_function) {
    Descriptors shape_descriptors = descriptors;
    shape_descriptors.insert(shape_descriptors.end(), kernel.arguments.begin(), kernel.arguments.end());
    if (PyObject* exception = kernel.shape_function(shape_descriptors.data(), 0, 0, output_dims.data()))
      return fail_with_exception(call, exception);
  }

  const size_t first_output_offset = descriptors.size();
  const auto new_output = kernel.is_channels_last ? call->new_channels_last_output : call->new_output;
  int64_t* dims = output_dims.data();
  double output_element_count = 0;
  for (size_t index = 0; index < kernel.outputs.size(); ++index) {
    const int rank = kernel.outputs[index].second.size();
    if (kernel.shape_function && kernel.should_permute(rank)) std::rotate(dims + 1, dims + rank - 1, dims + rank);
    const void* data = new_output(call, index, kernel.outputs[index].first, rank, dims);
    if (!data) return OPWELD_FAILED;
    output_element_count += append_descriptor(kernel, descriptors, data, dims, rank);
    dims += rank;
  }
  if (output_element_count == 0) return OPWELD_OK;
  element_count += output_element_count;
  descriptors.insert(descriptors.end(), kernel.arguments.begin(), kernel.arguments.end());

  const int64_t* const loop_dims = descriptors.data() + first_output_offset + 1;
  const int64_t count = Dims(loop_dims, loop_dims + kernel.parallel_axes).product();
  const auto work = static_cast<int64_t>(std::min(element_count * kernel.work_per_element, 1e15));
  LoopArgs args{kernel.body, descriptors.data()};
  const int status = call->parallel_for(call, count, work, run_chunk, &args);
  return args.exception ? fail_with_exception(call, args.exception) : status;
}

py::capsule make_numba_capsule(py::object owner, uintptr_t body, uintptr_t shape_function,
                               std::vector<InputType> inputs, std::vector<OutputType> outputs, Descriptors arguments,
                               int parallel_axes, double work_per_element, bool is_channels_last) {
  auto* const state = new NumbaKernel{{},
                                      std::move(owner),
                                      reinterpret_cast<EntryPoint>(body),
                                      reinterpret_cast<EntryPoint>(shape_function),
                                      std::move(inputs),
                                      std::move(outputs),
                                      std::move(arguments),
                                      parallel_axes,
                                      work_per_element,
                                      is_channels_last};
  state->kernel = {OPWELD_ABI_VERSION, state, run_numba_kernel, is_channels_last ? UINT64_MAX : 0};
  return {state, OPWELD_CAPSULE_NAME, [](void* pointer) { delete static_cast<NumbaKernel*>(pointer); }};
}

}  // namespace

void bind_numba_kernels(py::module_& module) { module.def("make_numba_capsule", make_numba_capsule); }

}  // namespace opweld
