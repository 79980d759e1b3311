// The bindings of the thread pool, the batcher, the partitioner and the simulation.
#pragma once

#include <pybind11/pybind11.h>

namespace opweld {

void bind_threading(pybind11::module_& module);

}  // namespace opweld
