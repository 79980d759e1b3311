"""Computes only the rows that an output depends on."""

import opweld
from opweld_live_rows import operators, packing


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return operators.OPERATORS


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [opweld.Pass("live_rows", packing.pack_live_rows, "schedule")]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return operators.KERNELS
