#include "python/python_kernel.h"

#include <pybind11/stl.h>

#include <exception>

#include "python/arrays.h"
#include "python/expected_output.h"
#include "python/gil.h"
#include "runtime/foreign_memory.h"
#include "runtime/kernel.h"

namespace opweld {
namespace {

constexpr py::ssize_t kMinAdoptedBytes = 16 << 20;

// Whether `error` is a MemoryError or was raised from one, as pybind11 and the reference kernels do.
bool is_out_of_memory(py::object error) {
  constexpr int kMaxCauses = 8;  // causes can form a cycle
  for (int count = 0; count < kMaxCauses && !error.is_none(); ++count) {
    if (PyErr_GivenExceptionMatches(error.ptr(), PyExc_MemoryError)) return true;
    error = error.attr("__cause__");
  }
  return false;
}

[[noreturn]] void throw_out_of_memory(py::handle error) {
  throw Error("out of memory: " + py::repr(error).cast<std::string>());
}

// Whether `result` is a large array that nothing else references. A copy of it would double the peak memory.
bool can_adopt(py::handle result) {
  if (result.ref_count() != 1 || !py::isinstance<py::array>(result)) return false;
  const auto array = py::reinterpret_borrow<py::array>(result);
  const auto is_sole_owner = [&](py::handle base) {
    if (base.ref_count() != 1 || !py::isinstance<py::array>(base)) return false;
    const auto owner = py::reinterpret_borrow<py::array>(base);
    return owner.owndata() && owner.nbytes() == array.nbytes();
  };
  return array.nbytes() >= kMinAdoptedBytes && array.writeable() && (array.flags() & py::array::c_style) &&
         (array.owndata() || is_sole_owner(py::detail::array_proxy(array.ptr())->base));
}

Tensor adopt_array(const py::array& array) {
  Tensor tensor = borrow_tensor(array);
  if (!tensor.storage) tensor.storage = adopt_memory(tensor.bytes, array.nbytes(), retain_object(array));
  return tensor;
}

class PythonKernel : public Kernel {
 public:
  // `raise_plugin_error(problem)` raises a PluginError. `on_error(error)` translates an exception of `function`.
  PythonKernel(py::object function, std::vector<ExpectedOutput> expected, py::object raise_plugin_error,
               py::object on_error)
      : function_(retain_object(std::move(function))),
        raise_plugin_error_(retain_object(std::move(raise_plugin_error))),
        on_error_(retain_object(std::move(on_error))),
        expected_(std::move(expected)) {
    for (const auto& [type, shape] : expected_) dtypes_.push_back(type ? retain_object(py::dtype(*type)) : nullptr);
  }
  bool accepts_objects() const override { return true; }
  BatchingTraits get_batching_traits() const override { return {BatchingTraits::Mode::isolated}; }

  void run(Call& call) const override {
    // Allocates this thread's exception state now. glibc aborts if a first throw needs it when memory is exhausted.
    [[maybe_unused]] const volatile int exception_count = std::uncaught_exceptions();
    const GilLock gil_lock;
    py::tuple inputs(call.inputs.size());
    for (size_t index = 0; index < call.inputs.size(); ++index) inputs[index] = to_python(call.inputs[index], false);
    try {
      py::object returned = call_function(inputs);
      if (!py::isinstance<py::tuple>(returned)) returned = py::make_tuple(returned);
      const py::tuple results(std::move(returned));
      if (results.size() < expected_.size())
        (*raise_plugin_error_)(py::str("gave {} outputs, not {}").format(results.size(), expected_.size()));
      for (size_t index = 0; index < call.outputs.size(); ++index) {
        const bool is_adopted = results.ref_count() == 1 && can_adopt(PyTuple_GetItem(results.ptr(), index));
        const py::object result = validate_output(results[index], index, inputs);
        call.outputs[index] = is_adopted ? adopt_array(result) : copy_from_python(result, Lifetime::request);
      }
    } catch (py::error_already_set& error) {
      if (error.matches(PyExc_MemoryError)) throw_out_of_memory(error.value());
      throw PythonException{std::move(error)};
    }
  }

 private:
  py::object call_function(const py::tuple& inputs, bool is_retry = false) const {
    if (PyObject* returned = PyObject_CallObject(function_->ptr(), inputs.ptr()))
      return py::reinterpret_steal<py::object>(returned);
    auto error = py::reinterpret_steal<py::object>(PyErr_GetRaisedException());
    if (!is_out_of_memory(error)) return (*on_error_)(error);
    if (is_retry) throw_out_of_memory(error);
    error = py::none();  // its traceback references the function's arrays
    unmap_idle_memory();
    return call_function(inputs, true);
  }

  py::object validate_output(py::object result, size_t index, const py::tuple& inputs) const {
    const bool may_be_scalar = !py::isinstance<py::array>(result) && !py::isinstance<py::list>(result);
    if (may_be_scalar && py::isinstance(result, py::module_::import("numpy").attr("generic")))
      result = py::array::ensure(result);
    const auto& [type, shape] = expected_.at(index);
    if (!type) return result;
    const auto resolve_size = [&](const ExpectedSize& size) {
      return resolve_expected_size(size, [&](int input, int axis) { return py::array(inputs[input]).shape(axis); });
    };
    py::str actual;
    if (py::isinstance<py::array>(result)) {
      const py::array array(result);
      bool is_valid = array.dtype().equal(*dtypes_[index]) && (!shape || shape->size() == size_t(array.ndim()));
      for (int axis = 0; is_valid && shape && axis < array.ndim(); ++axis)
        is_valid = resolve_size((*shape)[axis]).value_or(array.shape(axis)) == array.shape(axis);
      if (is_valid) return result;
      actual = py::str("{}{}").format(array.dtype(), py::list(array.attr("shape")));
    } else {
      actual = py::type::of(result).attr("__name__");
    }
    py::list sizes;
    for (const ExpectedSize& size : shape.value_or(std::vector<ExpectedSize>())) sizes.append(resolve_size(size));
    const py::object expected_shape = shape ? py::str(sizes).attr("replace")("None", "?") : py::str();
    return (*raise_plugin_error_)(py::str("gave {}, not {}{}").format(actual, *type, expected_shape));
  }

  std::shared_ptr<py::object> function_, raise_plugin_error_, on_error_;
  std::vector<ExpectedOutput> expected_;
  std::vector<std::shared_ptr<py::object>> dtypes_;
};

}  // namespace

void bind_python_kernels(py::module_& module) {
  module.def("kernel_from_function",
             [](py::object function, std::vector<ExpectedOutput> expected, py::object raise_plugin_error,
                py::object on_error) -> std::shared_ptr<Kernel> {
               return std::make_shared<PythonKernel>(function, std::move(expected), raise_plugin_error, on_error);
             });
}

}  // namespace opweld
