// The Python side validates all arguments of these functions.
#include "lookup.h"
#include "python_objects.h"
#include "svm.h"

namespace ml {
namespace {

template <class T>
std::vector<T> to_vector(const Array<T>& array) {
  return {array.data(), array.data() + array.size()};
}

py::capsule to_capsule(std::unique_ptr<Kernel> kernel) {
  return {static_cast<opweld_kernel*>(kernel.release()), OPWELD_CAPSULE_NAME,
          [](void* pointer) { delete static_cast<Kernel*>(static_cast<opweld_kernel*>(pointer)); }};
}

py::capsule make_label_encoder_capsule(Array<int64_t> keys, Array<uint8_t> values, int item_bytes, int32_t dtype) {
  return to_capsule(make_label_encoder(to_vector(keys), to_vector(values), item_bytes, dtype));
}

py::capsule make_one_hot_capsule(Array<int64_t> keys, Array<int64_t> columns, int64_t width, bool allows_unknown) {
  return to_capsule(make_one_hot_encoder(to_vector(keys), to_vector(columns), width, allows_unknown));
}

py::capsule make_svm_capsule(int kernel_type, float gamma, float coef0, float degree, Array<float> vectors,
                             Array<int64_t> class_starts, Array<float> coefficients, Array<float> rho,
                             Array<float> prob_a, Array<float> prob_b, Array<int64_t> labels, bool is_one_class) {
  return to_capsule(make_svm({KernelType(kernel_type), gamma, coef0, degree, vectors.shape(1), to_vector(vectors),
                              to_vector(class_starts), to_vector(coefficients), to_vector(rho), to_vector(prob_a),
                              to_vector(prob_b), to_vector(labels), is_one_class}));
}

}  // namespace
}  // namespace ml

PYBIND11_MODULE(_kernels, module) {
  module.def("make_label_encoder", ml::make_label_encoder_capsule);
  module.def("make_one_hot_encoder", ml::make_one_hot_capsule);
  module.def("make_svm", ml::make_svm_capsule);
  module.def("find_strings", ml::find_strings);
  module.def("encode_one_hot", ml::encode_one_hot);
  pybind11::class_<ml::ColumnFinder>(module, "ColumnFinder")
      .def(pybind11::init<std::vector<ml::ColumnFinder::Lookup>>())
      .def("find_strings", &ml::ColumnFinder::find_strings);
  module.def("make_score_dicts", ml::make_score_dicts);
}
