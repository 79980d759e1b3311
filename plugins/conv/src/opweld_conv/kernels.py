"""Convolution kernels. CHAINABLE_KERNELS need no per-shape setup; oneDNN is the fallback for what they decline."""

from collections.abc import Callable

import opweld_native as native
from opweld import Node, Priority, Recipe, Value, kernel, post_ops, require
from opweld_conv.merge_operator import merge_maps
from opweld_conv.operator import CONVOLUTIONS, is_transposed
from opweld_native import layers

MAX_DEPTHWISE_HEIGHT = 64
MAX_SKIPPED_ROWS = 16  # the padded input copy also stores the rows that a dilated kernel skips


def _require_1d_or_2d(weights: Value) -> None:
    require(weights.rank in (3, 4), f"expected weights of rank 3 or 4; got {weights.rank}")


def _make_layer_recipe(make_recipe: Callable[..., Recipe], node: Node, **settings: bool) -> Recipe:
    require(not is_transposed(node), "expected transposed=0; got 1")
    _require_1d_or_2d(node.input("W"))
    return make_recipe(
        node.input("X"), (node.input("W"), node.optional("B")), node.attrs, post_ops.operands(node), **settings
    )


@kernel(*CONVOLUTIONS, dtypes=["float32"], priority=Priority.PACKED_SPECIALIZED)
def depthwise_convolution(node: Node) -> Recipe:
    recipe = _make_layer_recipe(layers.depthwise_convolution, node)
    filters, channels, *kernel_shape = node.input("W").known_constant().shape
    require(
        channels == 1 and 1 < filters == node.attrs["group"],
        f"expected one filter per channel; got {filters} filters of {channels} channels, group={node.attrs['group']}",
    )
    require(
        len(kernel_shape) == 1 or kernel_shape[0] <= MAX_DEPTHWISE_HEIGHT,
        f"expected a kernel height of at most {MAX_DEPTHWISE_HEIGHT}; got {kernel_shape}",
    )
    return recipe


@kernel(*CONVOLUTIONS, dtypes=["float32"], priority=Priority.PACKED)
def direct_convolution(node: Node) -> Recipe:
    recipe = _make_layer_recipe(layers.direct_convolution, node, paired=bool(node.attrs.get("paired")))
    kernel_shape, dilations = node.input("W").known_constant().shape[2:], node.attrs.get("dilations") or [1]
    require(
        len(kernel_shape) == 1 or (kernel_shape[0] - 1) * (dilations[0] - 1) <= MAX_SKIPPED_ROWS,
        f"dilations {dilations} skip more than {MAX_SKIPPED_ROWS} input rows",
    )
    return recipe


@kernel("SqueezeExcite", dtypes=["float32"], priority=Priority.PACKED)
def squeeze_excite(node: Node) -> Recipe:
    _require_1d_or_2d(node.input("squeeze_weights"))
    squeeze, excite = ((node.input(f"{name}_weights"), node.optional(f"{name}_bias")) for name in ("squeeze", "excite"))
    return layers.squeeze_excite(node.input("x"), squeeze, excite, **node.attrs)


@kernel("FusedConv", dtypes=["float32"], priority=Priority.LIBRARY)
def fused_onednn_convolution(node: Node) -> Recipe:
    return native.convolution(
        node.input(0),
        node.input(1),
        node.optional(2),
        node.attrs,
        transposed=is_transposed(node),
        post_ops=node.attrs.get("post_ops", ()),
        operands=post_ops.operands(node),
    )


CHAINABLE_KERNELS = [depthwise_convolution, direct_convolution, squeeze_excite, merge_maps]
