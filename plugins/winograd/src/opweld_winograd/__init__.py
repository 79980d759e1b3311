"""Winograd's minimal filtering."""

import opweld
from opweld_winograd import tiles


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [tiles.WINOGRAD_CONV]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [opweld.Pass("winograd", tiles.RULES, "finish", phase="algorithm")]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [tiles.winograd_convolution]
