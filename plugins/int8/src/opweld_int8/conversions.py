"""Kernels for ONNX's own operators on quantized tensors."""

import opweld_native as native
from opweld import Node, Recipe, kernel, require
from opweld_int8.parameters import BYTE_TYPES

QUANTIZED_TYPES = (*BYTE_TYPES, "uint16", "int16")


@kernel("QuantizeLinear", dtypes=["float32"])
def quantize(node: Node) -> Recipe:
    require(
        node.output.dtype in QUANTIZED_TYPES, f"the output must be one of {QUANTIZED_TYPES}; got {node.output.dtype}"
    )
    require(not node.attrs["block_size"], f"block_size must be 0; got {node.attrs['block_size']}")
    require(node.attrs["precision"] in (0, 1), f"precision must be 0 or 1 (float32); got {node.attrs['precision']}")
    native.require_float32(node.input(1))
    return native.standard(node)


@kernel("DequantizeLinear", dtypes=QUANTIZED_TYPES)
def dequantize(node: Node) -> Recipe:
    require(not node.attrs["block_size"], f"block_size must be 0; got {node.attrs['block_size']}")
    native.require_float32(node.input(1), node.output)
    return native.standard(node)


@kernel("MatMulInteger", dtypes=BYTE_TYPES)
def integer_matmul(node: Node) -> Recipe:
    ranks = node.input(0).rank, node.input(1).rank
    require(1 not in ranks, f"A and B must have rank 2 or more; got {ranks}")
    return native.standard(node)


KERNELS = [
    quantize,
    dequantize,
    integer_matmul,
    native.standard_kernel(["DynamicQuantizeLinear"], ["float32"]),
]
