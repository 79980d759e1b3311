"""Keeps block-quantized 4-bit and 8-bit weights packed."""

import opweld
from opweld_block_quant import importing, kernels, operators


@opweld.hookimpl
def opweld_operators() -> list[opweld.Operator]:
    return [operators.BLOCK_WEIGHTS, operators.BLOCK_GATHER]


@opweld.hookimpl
def opweld_passes() -> list[opweld.Pass]:
    # The import runs first, since other passes would dequantize the weights.
    return [
        opweld.Pass(
            "block_quant_import",
            importing.import_packed_weights,
            "import",
            phase="operators",
            before=["microsoft_import"],
        ),
        opweld.Pass("block_quant_bias", importing.BIAS_RULES),
    ]


@opweld.hookimpl
def opweld_kernels() -> list[opweld.Kernel]:
    return [kernels.block_fc, kernels.block_matmul, kernels.block_gather, kernels.block_weights]
