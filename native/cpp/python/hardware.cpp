#include "python/hardware.h"

#include "runtime/cpu.h"

namespace opweld {

void bind_hardware_config(pybind11::module_& module) {
  module.def("get_hardware_config", [] {
    using namespace pybind11::literals;
    constexpr const char* kNames[] = {"avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16", "amx"};
    pybind11::set extensions;
    for (size_t index = 0; index < std::size(kNames); ++index)
      if (cpu_has(static_cast<Extension>(index))) extensions.add(kNames[index]);
    const HardwareConfig& config = get_hardware_config();
    return pybind11::dict("cpu_name"_a = config.cpu_name, "vendor"_a = config.vendor,
                          "core_count"_a = config.core_count, "lanes"_a = config.lanes,
                          "l2_cache_bytes"_a = config.l2_cache_bytes, "extensions"_a = pybind11::frozenset(extensions));
  });
}

}  // namespace opweld
