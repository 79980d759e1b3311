"""Fuses chains of data-movement operators."""

import opweld
from opweld_rearrange import concats, deferring, gathering


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [deferring.REARRANGE]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    # These run after the patterns that contain reshapes and transposes, but before convolutions are lowered.
    return [
        opweld.Pass("flatten_concats", concats.flatten_concats, "finish", before=["one_gather"], phase="merge"),
        opweld.Pass("one_gather", gathering.gather_moves, "finish", before=["conv_merge_maps"], phase="merge"),
        opweld.Pass("defer_moves", deferring.defer_moves, "finish", phase="layout"),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [deferring.deferred_moves]
