// Kernels that Numba has compiled. opweld_native/_numba_codegen.py generates their entry points.
#pragma once

#include <pybind11/pybind11.h>

namespace opweld {

// Adds `make_numba_capsule` to the module.
void bind_numba_kernels(pybind11::module_& module);

}  // namespace opweld
