// The executor's side of opweld_kernel.h.
#pragma once

#include <pybind11/pybind11.h>

namespace opweld {

// Adds `kernel_from_capsule` to the module.
void bind_capsule_kernels(pybind11::module_& module);

}  // namespace opweld
