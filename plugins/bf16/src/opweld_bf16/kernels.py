"""Kernels for an FC with precision="bf16", and for BfloatConv(x, weights, bias, *operands)."""

from collections.abc import Callable
from typing import Any

import opweld_native as native
from opweld import Node, Operator, Priority, Recipe, kernel, post_ops, require, require_cpu
from opweld_native import layers, packed
from opweld_native.windows import WINDOW_ATTRIBUTES


def _infer_type(node: Node) -> None:
    node.output.dtype = node.input(0).dtype


BFLOAT_CONV = Operator(
    "BfloatConv",
    infer=_infer_type,
    inputs=["x", "weights", "bias?"],
    attributes=[f"{name}?" for name in (*WINDOW_ATTRIBUTES, "post_ops")],
)


def _get_layer(node: Node) -> packed.Layer:
    return node.input("weights"), node.optional("bias")


def _require_bf16_instructions() -> None:
    require_cpu(native.bfloat16_unit() != "none", "bfloat16 arithmetic", native.instruction_set())


def _make_fc_recipe(make_recipe: Callable[..., Recipe], node: Node, weights: object, **settings: Any) -> Recipe:
    settings |= {"row_axes": node.attrs["in_num_col_dims"], "post_ops": node.attrs.get("post_ops", ())}
    recipe = make_recipe(node.input("x"), weights, operands=post_ops.operands(node), **settings)
    return native.then_reshape(recipe, node.attrs.get("reshape"))


def _require_bf16_precision(node: Node) -> None:
    require(node.attrs.get("precision") == "bf16", "")


@kernel("FC", dtypes=["float32"], attributes=["*", "precision"], priority=Priority.LOW_PRECISION_PACKED)
def bfloat_fc(node: Node) -> Recipe:
    _require_bf16_precision(node)
    _require_bf16_instructions()
    k = len(node.input("weights").known_constant())
    require(k % 2 == 0, f"expected an even number of weight rows; got k={k}")
    return _make_fc_recipe(packed.bfloat_fc, node, _get_layer(node))


@kernel("FC", dtypes=["float32"], attributes=["*", "precision"], priority=Priority.LOW_PRECISION_STORAGE)
def widening_fc(node: Node) -> Recipe:
    """Stores the weights in bfloat16, and computes in float32."""
    _require_bf16_precision(node)
    return _make_fc_recipe(packed.fc, node, [_get_layer(node)], storage="bfloat16")


@kernel("BfloatConv", dtypes=["float32"])
def bfloat_convolution(node: Node) -> Recipe:
    _require_bf16_instructions()
    channels = node.input("weights").known_constant().shape[1]
    require(channels % 2 == 0, f"expected an even number of input channels per group; got {channels}")
    return layers.bfloat_convolution(node.input("x"), _get_layer(node), node.attrs, post_ops.operands(node))


KERNELS = [bfloat_fc, widening_fc, bfloat_convolution]
