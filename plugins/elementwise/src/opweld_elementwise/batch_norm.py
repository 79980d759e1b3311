"""BatchNormalization(x, scale, bias, mean, variance)  ->  x * factor + shift

The Mul and the Add then join a chain, or become post-ops of the preceding matmul.
"""

import numpy as np

from opweld import Builder, Context, Node, Priority, Value, require, rule


def _lower_batch_norm(op: Builder, node: Node) -> Value:
    x = node.input(0)
    require(not node.attrs["training_mode"], "training_mode must be 0; got 1")
    require(x.dtype == "float32", f"the element type is {x.dtype}; expected float32")
    shape = x.known_shape()
    scale, bias, mean, variance = (
        value.known_constant("a parameter").astype(np.float64) for value in node.operands[1:]
    )
    require(len(shape) >= 2, f"the input must have rank >= 2; got {len(shape)}")
    shapes = [parameter.shape for parameter in (scale, bias, mean, variance)]
    require(len(set(shapes)) == 1, f"scale, bias, mean and variance must have equal shapes; got {shapes}")
    is_per_channel = scale.ndim == 1 and (scale.size == shape[1] or not isinstance(shape[1], int))
    require(is_per_channel, f"scale must have shape ({shape[1]},); got {scale.shape}")
    with np.errstate(all="ignore"):
        factor = scale / np.sqrt(variance + node.attrs["epsilon"])
        parts = [part.astype(np.float32) for part in (factor, bias - mean * factor)]
    factor, shift = (part.reshape(scale.size, *[1] * (len(shape) - 2)) for part in parts)
    return op.Add(op.Mul(x, factor), shift)


@rule(lambda op: op.BatchNormalization(op(["MatMul", "Gemm"], ...).shared(), ...))
def after_product(op: Builder, node: Node) -> Value:
    return _lower_batch_norm(op, node)


@rule(lambda op: op.BatchNormalization(...))
def anywhere(op: Builder, node: Node, context: Context) -> Value:
    context.require_ours(node, up_to=Priority.SPECIALIZED)
    return _lower_batch_norm(op, node)
