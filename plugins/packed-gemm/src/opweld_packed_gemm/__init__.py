"""FC on opweld's own GEMM."""

import opweld
from opweld_packed_gemm import gated, joined, kernels


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [gated.GATED_FC, joined.JOINED_FC]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [
        opweld.Pass("fc_gated", gated.fuse_gates, "finish", needs=["fc-enable"], before=["fc_joined"], phase="merge"),
        opweld.Pass("fc_joined", joined.join_matmuls, "finish", needs=["fc-enable"], phase="merge"),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [kernels.paired_fc, kernels.packed_fc]
