"""Rotary position embeddings (RoPE) as one operator."""

import opweld
from opweld_rotary import decomposed, operator, standard


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [operator.ROTATE]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [
        opweld.Pass("rotary_fuse", decomposed.RULES, before=["attention_fuse"]),
        opweld.Pass("rotary_operator", standard.lower_rotary_embeddings),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [operator.rotate]
