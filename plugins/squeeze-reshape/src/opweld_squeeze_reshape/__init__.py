"""Reshape, Squeeze, Unsqueeze and Flatten."""

import opweld
import opweld_native as native
from opweld_squeeze_reshape import chains, into_fc


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [
        opweld.Pass("merge_reshapes", chains.RULES, "simplify", after=["shape_arithmetic"], before=["drop_no_ops"]),
        opweld.Pass(
            "reshape_into_fc", into_fc.RULES, "combine", after=["fc_fuse"], before=["fc_enable"], needs=["fc-enable"]
        ),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    onednn_types = ("float32", "bfloat16", "float16", "int32", "int8", "uint8")
    return [
        opweld.Kernel(
            "onednn_reshape", chains.RESHAPES, native.onednn_reshape, onednn_types, priority=opweld.Priority.LIBRARY
        )
    ]
