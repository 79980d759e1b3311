#include "python/caching.h"

#include <pybind11/stl.h>

#include "python/arrays.h"
#include "runtime/parallel_checksum.h"
#include "runtime/request.h"
#include "runtime/weight_journal.h"

namespace opweld {
namespace {

// A tensor that retains `array` and uses its memory, if the array is numeric and dense.
Tensor share_tensor(const py::array& array) {
  Tensor tensor = borrow_tensor(array);
  if (tensor.dtype == DType::object) return tensor;
  if (!tensor.size() || !tensor.is_dense()) return copy_from_python(array, Lifetime::session);
  if (!tensor.storage) tensor.storage = retain_object(array);
  return tensor;
}

py::tuple record_weights(const py::function& build) {
  const WeightJournal journal;
  const py::object result = build();
  py::list arrays;
  for (const Tensor& tensor : journal.tensors()) arrays.append(to_python(tensor, false));
  return py::make_tuple(result, arrays);
}

py::object restore_weights(const py::function& build, const std::vector<py::array>& arrays) {
  std::vector<Tensor> tensors;
  for (const py::array& array : arrays) tensors.push_back(share_tensor(array));
  const WeightJournal journal(std::move(tensors));
  const py::object result = build();
  journal.check_all_restored();
  return result;
}

}  // namespace

void bind_caching(py::module_& module) {
  module.def("record_weights", &record_weights);
  module.def("restore_weights", &restore_weights);
  module.def("share_constant", &share_tensor);
  module.def("get_constant_array", [](const Tensor& constant) { return to_python(constant, false); });
  module.def("compute_checksum", [](const py::buffer& contiguous_buffer, int thread_count) {
    const py::buffer_info buffer = contiguous_buffer.request();
    const py::gil_scoped_release released;
    const Request request(thread_count);
    return compute_parallel_checksum(static_cast<const char*>(buffer.ptr), buffer.size * buffer.itemsize);
  });
}

}  // namespace opweld
