"""Recipes for convolutions."""

from collections.abc import Mapping, Sequence
from typing import Any

from opweld import PostOp, Recipe, Value, require
from opweld_native.recipes import require_float32, require_onednn

WINDOW_ATTRIBUTES = ("auto_pad", "dilations", "group", "output_padding", "output_shape", "pads", "strides")


def window_of(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `attrs` that define a convolution's geometry."""
    return {name: attrs[name] for name in WINDOW_ATTRIBUTES if name in attrs}


def convolution(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    attrs: Mapping[str, Any] | None = None,
    *,
    transposed: bool = False,
    post_ops: Sequence[PostOp] = (),
    operands: Sequence[Value] = (),
) -> Recipe:
    """A oneDNN convolution, with the `attrs` of ONNX's Conv or ConvTranspose. Constant weights are packed once.

    `operands` are those of the binary post-ops. The result is channels-last.
    """
    require_float32(x, weights, bias, *operands)
    require_onednn()
    require(weights.rank in (None, 3, 4, 5), f"oneDNN requires weights of rank 3 to 5; got {weights.rank}")
    settings = {"transposed": transposed, "weights": weights.constant, "post_ops": post_ops}
    inputs = [x, weights if weights.constant is None else None, bias, *operands]
    return Recipe("onednn_convolution", window_of(attrs or {}) | settings, inputs, WINDOW_ATTRIBUTES)
