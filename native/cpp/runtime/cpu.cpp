#include "runtime/cpu.h"

#include <sys/utsname.h>
#include <unistd.h>

#ifdef OPWELD_X86
#include <cpuid.h>
#endif

#include <algorithm>

namespace opweld {
namespace {

HardwareConfig detect_hardware() {
  utsname system{};
  uname(&system);
  HardwareConfig config{system.machine, "unknown", static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)),
                        get_lane_count(active_isa()),
                        std::clamp<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 512 << 10, 2 << 20)};
#ifdef OPWELD_X86
  unsigned brand[13] = {}, signature = 0, ignored;
  for (unsigned leaf = 0, *words = brand; leaf < 3; ++leaf, words += 4)
    __get_cpuid(0x80000002 + leaf, words, words + 1, words + 2, words + 3);
  const std::string name = reinterpret_cast<const char*>(brand);
  if (const size_t first = name.find_first_not_of(' '); first != name.npos)
    config.cpu_name = name.substr(first, name.find_last_not_of(' ') + 1 - first);
  const bool is_amd = __builtin_cpu_is("amd");
  config.vendor = is_amd ? "amd" : __builtin_cpu_is("intel") ? "intel" : "unknown";
  config.has_non_temporal_prefetch = is_amd;
  // AMD's family 1Ah is Zen 5. Earlier families have such adders too, but are not measured.
  __get_cpuid(1, &signature, &ignored, &ignored, &ignored);
  const unsigned family = (signature >> 8 & 15) + (signature >> 20 & 255);
  config.has_spare_adders = is_amd && active_isa() == Isa::avx512 && family >= 0x1a;
#endif
  return config;
}

}  // namespace

bool cpu_has(Extension extension) {
  // Following oneDNN lets ONEDNN_MAX_CPU_ISA limit both its kernels and opweld's.
  if (const std::optional<bool> is_used = onednn::query_extension(extension)) return *is_used;
#ifdef OPWELD_X86
  switch (extension) {
    case Extension::avx2: return __builtin_cpu_supports("avx2");
    case Extension::avx512:
      return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
             __builtin_cpu_supports("avx512vl");
    case Extension::avx512_vnni: return __builtin_cpu_supports("avx512vnni");
    case Extension::avx512_bf16: return __builtin_cpu_supports("avx512bf16");
    default: break;  // not every compiler can query the others
  }
#endif
  return false;
}

Isa active_isa() {
#ifdef OPWELD_ONLY_ISA
  return Isa::OPWELD_ONLY_ISA;
#else
  static const Isa isa = [] {
    if (cpu_has(Extension::avx512)) return Isa::avx512;
    return cpu_has(Extension::avx2) && __builtin_cpu_supports("fma") ? Isa::avx2 : Isa::baseline;
  }();
  return isa;
#endif
}

const HardwareConfig& get_hardware_config() {
  static const HardwareConfig config = detect_hardware();  // once, since CPUID traps in a virtual machine
  return config;
}

}  // namespace opweld
