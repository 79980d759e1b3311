"""BlockWeights(numbers, scales, zeros)      = ((numbers - zeros) * scales).T, the [K, N] weights of an FC
BlockGather(ids, numbers, scales, zeros) = ((numbers - zeros) * scales)[ids]
"""

import numpy as np
from onnx import TensorProto

from opweld import Builder, Node, Operator, Rows, Value

PARAMETERS = ("numbers", "scales", "zeros")
ATTRIBUTES = ("depth", "bits", "block_size")


def _dequantize(op: Builder, node: Node, ids: Value | None) -> Value:
    quantized, scales, zeros = (x and (op.Gather(x, ids) if ids else x) for x in map(node.optional, PARAMETERS))
    k, bits, block_size = (node.attrs[name] for name in ATTRIBUTES)
    block_count, leading_axes = node.input("scales").known_shape()[1], [0] * (len(ids.known_shape()) if ids else 1)

    def cast_and_unsqueeze(x: Value | None) -> Value:
        return op.Unsqueeze(op.Cast(x, to=TensorProto.FLOAT), [-1])

    unpacked = cast_and_unsqueeze(quantized)
    if bits < 8:
        shifted = op.Floor(op.Mul(unpacked, np.exp2(-np.arange(0, 8, bits, dtype=np.float32))))
        unpacked = op.Sub(shifted, op.Mul(op.Floor(op.Mul(shifted, 0.5**bits)), 2.0**bits))
    centered = op.Sub(
        op.Reshape(unpacked, [*leading_axes, block_count, block_size]),
        cast_and_unsqueeze(zeros) if zeros else float(1 << bits - 1),
    )
    return op.Slice(
        op.Reshape(op.Mul(centered, cast_and_unsqueeze(scales)), [*leading_axes, block_count * block_size]),
        [0],
        [k],
        [-1],
    )


def _infer_weights(node: Node) -> None:
    node.output.dtype = np.dtype(np.float32)
    node.output.shape = (node.attrs["depth"], node.input("numbers").known_shape()[0])


def _infer_gather(node: Node) -> None:
    node.output.dtype = np.dtype(np.float32)
    node.output.shape = (*node.input("ids").known_shape(), node.attrs["depth"])


BLOCK_WEIGHTS = Operator(
    "BlockWeights",
    lambda op, node: op.Transpose(_dequantize(op, node, None), perm=[1, 0]),
    _infer_weights,
    inputs=["numbers", "scales", "zeros?"],
    attributes=[*ATTRIBUTES, "int8_rows?"],
)
BLOCK_GATHER = Operator(
    "BlockGather",
    lambda op, node: _dequantize(op, node, node.input("ids")),
    _infer_gather,
    lambda node: Rows(len(node.input("ids").known_shape()), parameters=PARAMETERS, indices=("ids",)),
    inputs=["ids", "numbers", "scales", "zeros?"],
    attributes=ATTRIBUTES,
)
