#include "python/threading.h"

#include <pybind11/stl.h>

#include "runtime/batcher.h"
#include "runtime/openmp.h"
#include "runtime/partitioner.h"
#include "runtime/simulation.h"
#include "runtime/thread_pool.h"

namespace opweld {

void bind_threading(pybind11::module_& module) {
  using NodeTuple = std::pair<std::vector<int>, int>;
  module.def("configure_thread_pool", [](int core_count, const std::vector<NodeTuple>& nodes, bool allows_spinning) {
    ThreadPoolConfig config{core_count, {}, allows_spinning};
    for (const auto& [cpus, node_core_count] : nodes) config.nodes.push_back({cpus, node_core_count});
    configure_thread_pool(std::move(config));
  });
  module.def("get_openmp_places", &get_openmp_places);

  pybind11::class_<Batcher>(module, "Batcher")
      .def(pybind11::init<const Plan&>())
      .def_property_readonly("was_last_request_short", &Batcher::was_last_request_short)
      .def_property_readonly("merged_request_count", &Batcher::merged_request_count);

  using AxisTuple = std::tuple<int64_t, double, int64_t>;
  module.def("choose_thread_count", pybind11::overload_cast<int64_t, int>(&choose_thread_count));
  module.def("choose_partition", [](int thread_count, int64_t batch_count, AxisTuple rows, AxisTuple columns) {
    const auto to_axis = [](AxisTuple axis) {
      return TiledAxis{std::get<0>(axis), std::get<1>(axis), std::get<2>(axis)};
    };
    const Partition partition = choose_partition(thread_count, batch_count, to_axis(rows), to_axis(columns));
    return std::pair(partition.row_tile_count, partition.column_tile_count);
  });

  module.def("set_simulation_enabled", [](bool is_enabled) {
    thread_local std::optional<Simulation> simulation;
    simulation.reset();
    if (is_enabled) simulation.emplace();
  });
  module.def("read_clock", &read_clock);
}

}  // namespace opweld
