"""Scales and zero points."""

from typing import NamedTuple

import numpy as np

from opweld import Node, Value, require

BYTE_TYPES = ("uint8", "int8")
SIGN_SHIFT = 128  # added to an int8 and its zero point, gives the equivalent uint8


class Affine(NamedTuple):
    """real = (byte - zero) * scale, for a whole tensor."""

    scale: float
    zero: int
    signed: bool

    def to_scalars(self) -> tuple[np.generic, np.generic]:
        return np.float32(self.scale), (np.int8 if self.signed else np.uint8)(self.zero)


def is_per_tensor(value: Value | None) -> bool:
    """Whether a scale or zero point has one element, or is omitted."""
    return value is None or (value.shape is not None and all(size == 1 for size in value.shape))


def match_affine(node: Node | None) -> Affine | None:
    """The constant per-tensor parameters of a QuantizeLinear or DequantizeLinear between float32 and 8 bits."""
    if node is None:
        return None
    real, quantized = (node.input(0), node.output) if node.op == "QuantizeLinear" else (node.output, node.input(0))
    scale, zero = node.input(1).scalar, node.input(2).scalar if node.optional(2) else 0
    if scale is None or zero is None or not 0 < scale < np.inf or quantized.dtype not in BYTE_TYPES:
        return None
    is_float32 = real.dtype == node.input(1).dtype == "float32"
    return Affine(scale, int(zero), quantized.dtype == "int8") if is_float32 else None


def require_affine(node: Node | None) -> Affine:
    quantization = match_affine(node)
    require(quantization, f"{node} must have 8-bit values and a constant per-tensor float32 scale")
    assert quantization
    return quantization
