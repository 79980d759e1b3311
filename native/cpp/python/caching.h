// What the cache of compiled sessions needs: checksums, and the recording and restoring of weights.
#pragma once

#include <pybind11/pybind11.h>

namespace opweld {

void bind_caching(pybind11::module_& module);

}  // namespace opweld
