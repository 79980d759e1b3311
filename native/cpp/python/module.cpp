#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "onednn/onednn.h"
#include "ops/control/control.h"
#include "python/arrays.h"
#include "python/caching.h"
#include "python/capsule_gemm.h"
#include "python/capsule_kernel.h"
#include "python/gil.h"
#include "python/hardware.h"
#include "python/numba_kernel.h"
#include "python/python_kernel.h"
#include "python/run.h"
#include "python/threading.h"
#include "runtime/copy.h"
#include "runtime/cpu.h"
#include "runtime/mapped_files.h"
#include "runtime/plan.h"
#include "runtime/request.h"
#include "ukernels/isa.h"

namespace opweld {
namespace {

Attribute to_attribute(py::handle value) {
  if (py::isinstance<Kernel>(value)) return {KernelPtr(value.cast<std::shared_ptr<Kernel>>())};
  if (py::isinstance<py::array>(value)) return {borrow_tensor(value)};
  if (py::isinstance<py::str>(value)) return {value.cast<std::string>()};
  if (PyIndex_Check(value.ptr())) return {value.cast<int64_t>()};
  if (!py::isinstance<py::list>(value) && !py::isinstance<py::tuple>(value)) return {value.cast<double>()};
  Attribute::List items;
  for (py::handle item : value) items.push_back(to_attribute(item));
  return {std::move(items)};
}

std::shared_ptr<Kernel> build_kernel(const std::string& family, const py::dict& recipe_attributes,
                                     const std::set<std::string>& may_ignore, int thread_count) {
  Attributes attributes;
  for (const auto& [name, value] : recipe_attributes)
    if (!value.is_none()) attributes.items[name.cast<std::string>()] = to_attribute(value);
  py::gil_scoped_release released;
  const Request request(thread_count);
  const KernelPtr kernel = make_kernel(family, attributes);
  for (const auto& [name, value] : attributes.items)
    if (!attributes.read_keys.count(name) && !may_ignore.count(name))
      throw py::type_error("the family '" + family + "' does not read the recipe's key '" + name + "'");
  return std::const_pointer_cast<Kernel>(kernel);
}

using StepTuple = std::tuple<std::shared_ptr<Kernel>, std::vector<int>, std::vector<int>, std::string>;

std::shared_ptr<Plan> build_plan(int slot_count, std::vector<int> inputs, std::vector<int> outputs,
                                 std::map<int, Tensor> constants, const std::vector<StepTuple>& step_tuples) {
  std::vector<Plan::Step> steps;
  for (const auto& [kernel, input_slots, output_slots, label] : step_tuples)
    steps.push_back({kernel, input_slots, output_slots, label});
  // A plan without inputs only folds constants, during a load.
  const auto delete_plan = [releases_memory = !inputs.empty()](Plan* plan) {
    delete plan;
    if (releases_memory) release_idle_memory();
  };
  return {new Plan(slot_count, std::move(inputs), std::move(outputs), std::move(constants), std::move(steps)),
          delete_plan};
}

}  // namespace

PYBIND11_MODULE(_native, module) {
  py::register_exception<Error>(module, "Error");
  check_interrupt = [] {
    const GilLock gil_lock;
    if (PyErr_CheckSignals()) throw PythonException{py::error_already_set()};
  };

  py::class_<Tensor>(module, "Constant").def(py::init([](py::handle value, int thread_count) {
    const Request request(thread_count);
    return copy_from_python(value, Lifetime::session);
  }));

  py::class_<Kernel, std::shared_ptr<Kernel>>(module, "Kernel")
      .def(py::init(&build_kernel))
      .def_property_readonly("variant", &Kernel::variant);

  bind_caching(module);
  bind_capsule_kernels(module);
  bind_capsule_gemm(module);
  bind_numba_kernels(module);
  bind_python_kernels(module);
  bind_hardware_config(module);

  py::class_<Plan, Kernel, std::shared_ptr<Plan>>(module, "Plan")
      .def(py::init(&build_plan))
      .def("run",
           [](const Plan& plan, const py::list& inputs, int thread_count, py::handle stop_flag, py::handle in_place,
              Batcher* batcher) { return run_plan(plan, inputs, thread_count, stop_flag, in_place, batcher, nullptr); })
      .def("run_timed",
           [](const Plan& plan, const py::list& inputs, int thread_count, py::handle stop_flag, py::handle in_place) {
             Profile profile;
             py::list outputs = run_plan(plan, inputs, thread_count, stop_flag, in_place, nullptr, &profile);
             return std::make_pair(outputs, profile.seconds);
           })
      .def("run_profiled", &profile_plan);
  bind_threading(module);

  module.def("guard_mapping", [](const py::buffer& mapping) {
    const py::buffer_info pages = mapping.request();
    return py::cpp_function([mapping_id = guard_mapping(pages.ptr, pages.size)] { release_mapping(mapping_id); });
  });
  module.def("set_memory_limit", &set_memory_limit);
  module.def("trim_memory_after_load", [](size_t request_bytes, int thread_count) {
    const py::gil_scoped_release released;
    const Request request(thread_count);
    trim_memory_after_load();
    prefault_memory(request_bytes);
  });
  module.def("instruction_set", [] {
    return active_isa() == Isa::avx512 ? "avx512" : active_isa() == Isa::avx2 ? "avx2" : "baseline";
  });
  module.def("has_spare_adders", [] { return get_hardware_config().has_spare_adders; });
  module.def("has_vnni", [] { return cpu_has(Extension::avx2_vnni) || cpu_has(Extension::avx512_vnni); });
  module.def("bfloat16_unit", [] {
    if (cpu_has(Extension::amx)) return "amx";
    return cpu_has(Extension::avx512_bf16) ? "avx512" : "none";
  });
  module.def("onednn_version", []() -> py::object {
    const auto version = onednn::version();
    return version ? py::object(py::tuple(py::cast(*version))) : py::none();
  });
}

}  // namespace opweld
