"""Matmuls in block-scaled int16 on request."""

import opweld
from opweld_int16 import kernels, on_request


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    # It runs after the merges, so that the graph has the same fusions as in float32.
    return [
        opweld.Pass(
            "int16_on_request",
            on_request.convert_layers,
            "finish",
            after=["winograd"],
            before=["conv_paired"],
            phase="algorithm",
            needs=["fc-enable", "fc_fuse"],
            precision="int16",
        )
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [kernels.int16_fc, kernels.int16_storage_fc]
