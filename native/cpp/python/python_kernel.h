// Kernels that are Python functions. They are the only steps that reacquire the GIL.
#pragma once

#include <pybind11/pybind11.h>

namespace opweld {

void bind_python_kernels(pybind11::module_& module);

}  // namespace opweld
