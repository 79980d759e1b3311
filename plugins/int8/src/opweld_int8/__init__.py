"""Quantized models on exact integer kernels, and int8 on request."""

import opweld
from opweld_int8 import cleanup, conversions, integer, layers, on_request, outputs, qdq, rows, weights


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [layers.QUANTIZED_FC, layers.QUANTIZED_CONV, rows.QUANTIZE_ROWS, on_request.ROTATED_CONV]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    # These come before the stage "fuse", whose patterns then see a layer where the float model has one.
    return [
        opweld.Pass("int8_tidy", cleanup.RULES, "simplify", phase="recognize"),
        opweld.Pass("int8_layers", [*qdq.RULES, *integer.RULES], "simplify", after=["int8_tidy"]),
        opweld.Pass("int8_weights", weights.RULES, "simplify", after=["int8_layers"]),
        opweld.Pass("int8_unsigned", cleanup.make_unsigned, "simplify", after=["int8_weights"]),
        opweld.Pass("int8_outputs", outputs.RULES, "combine", phase="epilogue"),
        opweld.Pass(
            "int8_on_request",
            on_request.quantize_layers,
            "finish",  # after the merges, so that FC layers have the same fusions as in float32
            phase="algorithm",
            before=["winograd", "conv_paired"],
            needs=["fc-enable", "fc_fuse"],
            precision="int8",
        ),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [
        layers.quantized_fc,
        layers.quantized_convolution,
        rows.quantize_rows,
        on_request.rotated_fc,
        on_request.rotated_convolution,
        *conversions.KERNELS,
    ]
