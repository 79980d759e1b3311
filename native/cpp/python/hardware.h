#pragma once

#include <pybind11/pybind11.h>

namespace opweld {

// Defines get_hardware_config(), which returns the fields of opweld_native.processor.HardwareConfig as a dict.
void bind_hardware_config(pybind11::module_& module);

}  // namespace opweld
