"""MatMul with the transposes, reshapes, scales and activations around it."""

import opweld
from opweld_matmul_transpose_reshape import fusions, operator, simple


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [operator.FUSED_MATMUL]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [
        opweld.Pass("matmul_simple", simple.RULES, "combine", after=["fc_fuse"]),
        opweld.Pass("matmul_transpose_reshape", fusions.LAYOUT_RULES, "combine", after=["fc_enable", "matmul_simple"]),
        opweld.Pass(
            "matmul_post_ops", fusions.POST_OP_RULES, "combine", after=["matmul_transpose_reshape"], phase="epilogue"
        ),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [operator.simple_matmul, operator.strided_matmul]
