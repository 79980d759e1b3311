"""Fully connected layers."""

import opweld
from opweld_fc_enable import enable, fuse, kernels, operator

ONEDNN = opweld.PassSet(add=("simplify", "matmul-transpose-reshape", "fc-enable", "squeeze-reshape"))


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [operator.FC]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [
        opweld.Pass("fc_fuse", fuse.RULES, "combine"),
        opweld.Pass("fc_enable", enable.RULES, "combine", after=["fc_fuse"], phase="epilogue"),
        # Runs late, because an FC with `reshape` cannot be row-packed, gated or joined.
        opweld.Pass("fc_reshape", enable.RESHAPE_RULES, "finish", phase="layout"),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return kernels.KERNELS
