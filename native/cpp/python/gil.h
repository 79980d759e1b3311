// Calls into Python during a request.
#pragma once

#include <pybind11/pybind11.h>

#include "runtime/fork.h"

namespace opweld {

// Holds the GIL, and releases the fork lock meanwhile.
class GilLock {
  ForkUnlock fork_unlock_;
  pybind11::gil_scoped_acquire gil_;
};

// Propagates a Python exception through a plan. It is no std::exception, so no handler there rewraps it.
struct PythonException {
  pybind11::error_already_set error;
};

}  // namespace opweld
