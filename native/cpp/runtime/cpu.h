// What the CPU has. No other file checks a vendor or a model.
#pragma once

#include <optional>
#include <string>

#include "ukernels/isa.h"

namespace opweld {

enum class Extension { avx2, avx2_vnni, avx512, avx512_vnni, avx512_bf16, amx };

// Whether the CPU has these instructions, and ONEDNN_MAX_CPU_ISA allows them.
bool cpu_has(Extension extension);

namespace onednn {
// Defined in onednn/. Returns whether oneDNN uses `extension`, or nothing in a build without oneDNN.
std::optional<bool> query_extension(Extension extension);
}  // namespace onednn

struct HardwareConfig {
  std::string cpu_name, vendor;
  int core_count;                  // logical CPUs that are online, whatever the affinity mask
  int lanes;                       // floats per vector of active_isa()
  int64_t l2_cache_bytes;          // per core, clamped to the range that the kernels are tuned for
  bool has_spare_adders;           // vector additions have execution units besides the FMA units
  bool has_non_temporal_prefetch;  // such a prefetch bypasses the L3 cache only; Intel's bypasses L2 too
};

const HardwareConfig& get_hardware_config();

}  // namespace opweld
