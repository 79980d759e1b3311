"""What the CPU has, and which GEMM is profitable on it."""

import functools
import platform
from dataclasses import dataclass

from opweld import require, require_cpu
from opweld_native import _native, costs


@dataclass(frozen=True)
class HardwareConfig:
    """The CPU as the kernels use it: ONEDNN_MAX_CPU_ISA limits `lanes` and `extensions`."""

    cpu_name: str
    vendor: str  # "amd", "intel" or "unknown"
    core_count: int  # logical CPUs that are online, whatever the affinity mask
    lanes: int  # float32 elements per vector: 4, 8 or 16
    l2_cache_bytes: int  # per core, clamped to the range that the kernels are tuned for
    extensions: frozenset[str]  # of avx2, avx2_vnni, avx512, avx512_vnni, avx512_bf16 and amx


@functools.cache
def get_hardware_config() -> HardwareConfig:
    """Returns the description of this CPU."""
    return HardwareConfig(**_native.get_hardware_config())


def require_own_gemm_pays() -> None:
    """Declines where oneDNN should multiply matrices: on an x86 CPU without AVX2."""
    lacks_avx2 = _native.instruction_set() == "baseline" and platform.machine() == "x86_64"
    require_cpu(
        not (lacks_avx2 and _native.onednn_version()),
        "256-bit vectors, since it outperforms oneDNN only with AVX2 or AVX-512",
        get_hardware_config().cpu_name,
    )


def require_pairing_pays(depth: int, columns: int) -> None:
    """Declines unless the paired GEMM is faster than the float32 GEMM for weights of this size.

    a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1, whose last two terms are summed once per row and per column.
    Of every three multiplications, one becomes two additions, which run on units that would be idle.
    """
    cpu_name = get_hardware_config().cpu_name
    require_cpu(_native.has_spare_adders(), "AMD Zen 5 cores and AVX-512 for the paired GEMM", cpu_name)
    require(
        costs.estimate_pairing_saving(depth, columns) > 0,
        f"the weights are too small to gain from the paired GEMM; got k={depth}, columns={columns}",
    )
