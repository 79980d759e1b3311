"""Recipes for matmuls and convolutions of 8-bit integers."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from opweld import Array, Node, PostOp, Recipe, Value, require
from opweld_native import layers, packed
from opweld_native.recipes import require_float32, then_reshape
from opweld_native.windows import window_of


class Quantized(NamedTuple):
    """real = (bytes - zero) * scale. Without a scale, a layer's result stays int32."""

    bytes: Value
    scale: Value | None = None
    zero: Value | None = None


class Requantization(NamedTuple):
    """How a layer's result is quantized. With a `residual` of uint8, their sum is then quantized once more."""

    y_scale: float
    y_zero: int
    y_signed: bool = False
    residual: Value | None = None
    residual_scale: float | None = None
    residual_zero: int | None = None
    sum_scale: float | None = None
    sum_zero: int | None = None


def integer_layer(
    x: Quantized,
    weights: Quantized,
    bias: Value | None = None,
    *,
    window: Mapping[str, Any] | None = None,
    post_ops: Sequence[PostOp] = (),
    operands: Sequence[Value] = (),
    result: Requantization | None = None,
) -> Recipe:
    """A matmul with constant [k, columns] weights; or, given the attributes of Conv as `window`, a convolution.

    x is quantized per tensor or per row, and the weights per tensor or per output channel.
    The bias is int32 or float32.
    """
    matrix = weights.bytes.known_constant("the weights' tensor")
    require(matrix.dtype in ("uint8", "int8"), f"the weights are {matrix.dtype}; expected uint8 or int8")
    require(matrix.size, f"the weights are empty: their shape is {matrix.shape}")
    require_float32(x.scale, weights.scale, *operands)
    geometry = window_of(window or {})
    attrs: dict[str, Any] = geometry | {"weights": matrix, "post_ops": post_ops} | (result._asdict() if result else {})
    for name, value in {"scales": weights.scale, "zeros": weights.zero, "bias": bias}.items():
        if value:
            attrs[name] = array = value.known_constant(f"the tensor of {name}")
            is_per_channel = array.ndim <= 1 and array.size in (1, matrix.shape[window is None])
            require(is_per_channel, f"{name} must have one element, or one per output channel; got shape {array.shape}")
    residual = attrs.pop("residual", None)
    family = "quantized_fc" if window is None else "quantized_convolution"
    return Recipe(family, attrs, [*x, residual, *operands], geometry)


def quantize_rows(x: Value, row_axes: int) -> Recipe:
    """uint8, with a scale and a zero point for each index of the first `row_axes` axes: three outputs."""
    require_float32(x)
    return Recipe("quantize_rows", {"row_axes": row_axes}, [x])


def _to_rotated(recipe: Recipe, family: str, balance: Array | None, emulate_vnni: bool) -> Recipe:
    settings = {"balance": balance, "emulate_vnni": emulate_vnni or None}
    return dataclasses.replace(recipe, family=family, attrs={**recipe.attrs, **settings})


def make_rotated_fc_recipe(node: Node, balance: Array | None = None, *, emulate_vnni: bool = False) -> Recipe:
    """An FC, JoinedFC or GatedFC whose float32 operands are rotated and quantized to 8 bits, in blocks of 128.

    `balance` has a positive factor for each input channel, which multiplies x and divides the weights.
    `emulate_vnni` selects the portable kernel, which has the loops and the weight layout of the VNNI kernels.
    """
    recipe = packed.make_fc_recipe(node)
    matmul = recipe.attrs["kernel"] if "reshape" in node.attrs else recipe
    return then_reshape(_to_rotated(matmul, "rotated_fc", balance, emulate_vnni), node.attrs.get("reshape"))


def make_rotated_convolution_recipe(
    x: Value, layer: packed.Layer, attrs: Mapping[str, Any], operands: Sequence[Value], balance: Array | None = None
) -> Recipe:
    """The same for a convolution of one group. `attrs` are those of Conv, and may hold `post_ops`."""
    require(attrs.get("group", 1) == 1, f"group must be 1; got {attrs.get('group')}")
    return _to_rotated(layers.direct_convolution(x, layer, attrs, operands), "rotated_convolution", balance, False)
