"""Recipes for the convolutions that multiply patches of an image, and need no per-shape setup."""

from collections.abc import Mapping, Sequence
from typing import Any

from opweld import Node, PostOp, Recipe, Value, require
from opweld_native.recipes import require_float32
from opweld_native.windows import WINDOW_ATTRIBUTES, window_of


def transposed_convolution(
    x: Value,
    weights: Value,
    bias: Value | None,
    attrs: Mapping[str, Any],
    *,
    post_ops: Sequence[PostOp] = (),
    operands: Sequence[Value] = (),
) -> Recipe:
    """ConvTranspose with any of ONNX's `attrs`, as a GEMM and an overlap-add. Constant weights are packed once.

    `operands` are those of the binary post-ops. The result is channels-last.
    """
    require_float32(x, weights, bias, *operands)
    settings = window_of(attrs) | {"weights": weights.constant, "post_ops": post_ops}
    inputs = [x, weights if weights.constant is None else None, bias, *operands]
    return Recipe("transposed_convolution", settings, inputs, WINDOW_ATTRIBUTES)


def deformable_convolution(node: Node) -> Recipe:
    """A DeformConv node on images. The result is channels-last."""
    require_float32(*node.inputs)
    x, weights, *other_inputs = node.inputs
    require(
        4 in (node.input("X").rank, node.input("W").rank),
        f"X or W must have rank 4; got {node.input('X').rank} and {node.input('W').rank}",
    )
    constant = node.input("W").constant
    inputs = [x, weights if constant is None else None, *other_inputs]
    return Recipe("deformable_convolution", node.attrs | {"weights": constant}, inputs, node.attrs)
