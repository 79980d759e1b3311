"""Gather(dequantize(table), ids)  ->  dequantize(Gather(table, ids));  any other dequantize(constant)  ->  constant

Applies to the constants that no quantized layer has absorbed.
"""

import numpy as np

from opweld import Array, Builder, Node, Value, require, rule
from opweld_int8.parameters import BYTE_TYPES, is_per_tensor


def dequantize_constant(node: Node) -> Array:
    """The result of a DequantizeLinear of constants."""
    x = node.input(0).known_constant()
    axis, block_size = node.attrs["axis"], node.attrs["block_size"]

    def broadcast_parameter(value: Value) -> Array:
        array = value.known_constant("a scale or zero point")
        if array.size == 1:
            return array.reshape(())
        require(-x.ndim <= axis < x.ndim, f"axis must be in [{-x.ndim}, {x.ndim}); got {axis}")
        block_count = -(-x.shape[axis] // max(block_size, 1))
        base_shape = x.shape if block_size > 0 else (1,) * x.ndim
        shape = (*base_shape[: axis % x.ndim], block_count, *base_shape[axis % x.ndim + 1 :])
        expected = shape if block_size > 0 else (block_count,)
        require(array.shape == expected, f"the scale and zero point must have shape {expected}; got {array.shape}")
        return array.take(np.arange(x.shape[axis]) // block_size, axis) if block_size > 0 else array.reshape(shape)

    real = x.astype(np.float32)
    if zero := node.optional(2):
        real -= broadcast_parameter(zero).astype(np.float32)
    real *= broadcast_parameter(node.input(1)).astype(np.float32)
    return real.astype(node.output.dtype, copy=False)


@rule(
    lambda op, table, scale, zero, ids: op.Gather(
        op.DequantizeLinear(table, scale, zero).named("real").shared(), ids, axis=0
    )
)
def _lookup(op: Builder, real: Value, table: Value, scale: Value, zero: Value | None, ids: Value) -> Value | None:
    source = real.producer
    if source is None or table.constant is None or table.dtype not in BYTE_TYPES or table.rank != 2:
        return None
    require(not source.attrs["block_size"], f"the table's block_size must be 0; got {source.attrs['block_size']}")
    rows = op.Gather(table, ids)
    if is_per_tensor(scale) or source.attrs["axis"] % 2:
        return op.like(source, [rows, scale, zero], axis=-1).output
    require(real.dtype == scale.dtype == "float32", f"expected float32; got output {real.dtype}, scale {scale.dtype}")

    def gather_parameter(parameter: Value) -> Value:
        return op.Gather(parameter.known_constant("a scale or zero point").astype(np.float32).reshape(-1, 1), ids)

    levels = op.DequantizeLinear(rows, np.float32(1))
    return op.Mul(op.Sub(levels, gather_parameter(zero)) if zero else levels, gather_parameter(scale))


@rule(lambda op: op.DequantizeLinear(...))
def _fold(node: Node) -> Value | None:
    is_constant = node.output.dtype is not None and all(value.constant is not None for value in node.operands)
    return Value.of(dequantize_constant(node)) if is_constant else None


RULES = [_lookup, _fold]
