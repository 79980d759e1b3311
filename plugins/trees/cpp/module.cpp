#include <pybind11/numpy.h>

#include "ensemble.h"
#include "node_index.h"

namespace py = pybind11;

namespace trees {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

template <class T>
std::vector<T> read_vector(py::handle record, const char* name) {
  const Array<T> array(record.attr(name));
  return {array.data(), array.data() + array.size()};
}

template <class T>
T read_scalar(py::handle record, const char* name) {
  return record.attr(name).cast<T>();
}

py::array_t<int32_t> find_node_indices(Array<int64_t> trees, Array<int64_t> ids, Array<int64_t> query_trees,
                                       Array<int64_t> query_ids) {
  NodeIndex index(trees.data(), ids.data(), ids.size());
  py::array_t<int32_t> result(query_ids.size());
  std::transform(query_trees.data(), query_trees.data() + result.size(), query_ids.data(), result.mutable_data(),
                 [&](int64_t tree, int64_t id) { return index.find_node(tree, id); });
  return result;
}

// Takes the records of opweld_trees.attributes, which has validated them.
py::capsule make_kernel(py::handle nodes, py::handle weights, py::handle scoring, bool has_f64_input,
                        bool has_f64_scores) {
  const py::object shared = scoring.attr("shared");
  auto ensemble =
      Ensemble::create_ensemble({read_vector<Child>(nodes, "roots"), read_vector<Child>(nodes, "if_true"),
                                 read_vector<Child>(nodes, "if_false"), read_vector<uint32_t>(nodes, "features"),
                                 read_vector<uint8_t>(nodes, "modes"), read_vector<uint8_t>(nodes, "missing_is_true"),
                                 read_vector<double>(nodes, "thresholds"), read_vector<double>(nodes, "members")},
                                {read_vector<uint32_t>(weights, "leaves"), read_vector<uint32_t>(weights, "targets"),
                                 read_vector<double>(weights, "values"), read_scalar<uint32_t>(weights, "leaf_count"),
                                 read_scalar<uint32_t>(weights, "target_count"),
                                 Aggregate(read_scalar<int>(weights, "aggregate")), has_f64_input},
                                {read_scalar<double>(scoring, "scale"),
                                 read_vector<double>(scoring, "base"),
                                 Transform(read_scalar<int>(scoring, "transform")),
                                 {read_scalar<int>(shared, "target"), read_scalar<double>(shared, "threshold")},
                                 read_vector<int64_t>(scoring, "labels")},
                                has_f64_scores);
  return {static_cast<opweld_kernel*>(ensemble.release()), OPWELD_CAPSULE_NAME,
          [](void* pointer) { delete static_cast<Ensemble*>(static_cast<opweld_kernel*>(pointer)); }};
}

}  // namespace
}  // namespace trees

PYBIND11_MODULE(_kernel, module) {
  module.def("find_node_indices", trees::find_node_indices);
  module.def("make_kernel", trees::make_kernel);
}
