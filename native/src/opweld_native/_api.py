"""The public names of the package, which imports this module when one of them is first used."""

from opweld_native._native import bfloat16_unit, instruction_set, onednn_version
from opweld_native._numba_kernels import from_numba
from opweld_native._packed_matrix import pack_matrix
from opweld_native.building import get_include, get_onednn_library
from opweld_native.capsules import from_capsule, local_response_norm
from opweld_native.elementwise import ElementwiseProgram, eltwise, program
from opweld_native.processor import get_hardware_config, require_pairing_pays
from opweld_native.recipes import (
    ELEMENT_TYPES,
    NUMBER_TYPES,
    fc,
    matmul,
    onednn_reshape,
    reorder,
    require_float32,
    require_onednn,
    then_reshape,
)
from opweld_native.standard_ops import dimensions, global_max_pool, standard, standard_kernel
from opweld_native.windows import convolution

__all__ = [
    "ELEMENT_TYPES",
    "NUMBER_TYPES",
    "ElementwiseProgram",
    "bfloat16_unit",
    "convolution",
    "dimensions",
    "eltwise",
    "fc",
    "from_capsule",
    "from_numba",
    "get_hardware_config",
    "get_include",
    "get_onednn_library",
    "global_max_pool",
    "instruction_set",
    "local_response_norm",
    "matmul",
    "onednn_reshape",
    "onednn_version",
    "pack_matrix",
    "program",
    "reorder",
    "require_float32",
    "require_onednn",
    "require_pairing_pays",
    "standard",
    "standard_kernel",
    "then_reshape",
]
