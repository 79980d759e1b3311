"""Decomposes operators that would run in Python into operators that have native kernels."""

import opweld
from opweld_decompose import float64, fourier, int16, layers, rare


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    return [
        opweld.Pass("decompose_dft", fourier.RULES),
        opweld.Pass("decompose_layers", layers.RULES, "simplify"),
        opweld.Pass("decompose_float64", float64.RULES, "lower"),
        opweld.Pass("decompose_rare", rare.RULES, "lower"),
        opweld.Pass("decompose_shorts", int16.RULES, "lower"),
    ]
