"""Conv or FusedConv with a 3x3 window and stride 1  ->  WinogradConv, where the cost model expects a gain

A tile of m x m outputs takes (m + 2)² multiplications per channel pair instead of 9 m². The overhead is a transform of
each tile's inputs and outputs, and weights that are (m + 2)² / 9 times as large.
"""

import math

import numpy as np

from opweld import Array, Builder, Context, Node, Operator, Priority, Recipe, Value, kernel, post_ops, require, rule
from opweld_native import layers
from opweld_native.costs import CHANNEL_BLOCK, MIN_COMPUTE_BOUND_ROWS, estimate_matmul_cost, estimate_winograd_cost
from opweld_native.windows import WINDOW_ATTRIBUTES

MIN_WEIGHT_MAGNITUDE = 2.0**-100
DEFAULT_SIZE_TIMES_CHANNELS = 3584  # networks halve the image size as they double the channels: 56 x 64, 7 x 512


def _estimate_output_size(result: Value, channels: int) -> list[int]:
    """The batch, height and width: static dimensions, or else defaults typical of ResNet."""
    default_size = max(DEFAULT_SIZE_TIMES_CHANNELS // channels, 7)
    batch, _, *spatial_dims = result.shape if result.shape and result.rank == 4 else [None] * 4
    return [
        dim if isinstance(dim, int) else default
        for dim, default in zip([batch, *spatial_dims], [1, default_size, default_size], strict=True)
    ]


def _require_safe_weights(weights: Array) -> None:
    """The kernel bounds its error per tile. This declines weights for which no transform error is acceptable."""
    filters = weights.reshape(len(weights), -1)
    minima, maxima = filters.min(1), filters.max(1)
    magnitudes = np.maximum(-minima, maxima)
    require(
        MIN_WEIGHT_MAGNITUDE < magnitudes.max() < 1 / MIN_WEIGHT_MAGNITUDE,
        f"expected a largest weight magnitude between 2**-100 and 2**100; got {magnitudes.max()}",
    )
    # Multiples of 1/256 count as integers, because a pass may have folded a power of two into them.
    candidates = filters[(magnitudes > 0) & (magnitudes * 256 % 1 == 0)]
    require((candidates * 256 % 1).any(1).all(), "a filter has only integer weights, whose sums must stay exact")
    require(
        ((minima < 0) & (maxima > 0)).any(),
        "no filter has weights of both signs, so rounding could flip an output's sign",
    )


@rule(lambda op: op(["Conv", "FusedConv"], ...))
def _winograd(op: Builder, node: Node, context: Context) -> Value | None:
    attrs, shape = node.attrs, node.input("W").shape
    if shape is None or shape[2:] != (3, 3) or attrs.get("transposed") or shape[1] == 1:
        return None
    strides, dilations = attrs.get("strides", ()), attrs.get("dilations", ())
    require({*strides, *dilations} <= {1}, f"expected strides and dilations of 1; got {strides} and {dilations}")
    weights = node.input("W").known_constant("the weight tensor")
    require(
        weights.dtype == np.float32 and weights.size,
        f"expected non-empty float32 weights; got {weights.dtype}{list(shape)}",
    )
    (filters, group_channels), groups = weights.shape[:2], attrs.get("group", 1)
    require(
        groups == 1 or 0 < groups * CHANNEL_BLOCK <= filters,
        f"expected at least {CHANNEL_BLOCK} filters per group; got {filters} in {groups} groups",
    )
    channels = group_channels * groups
    batch, height, width = _estimate_output_size(node.output, max(channels, filters))
    costs = {
        size: estimate_winograd_cost(
            size, batch * math.ceil(height / size) * math.ceil(width / size), channels, filters, groups
        )
        for size in (2, 4)
    }
    direct_cost = estimate_matmul_cost(9 * channels, filters // groups, batch * height * width)
    tile = min(costs, key=costs.__getitem__)
    require(
        costs[tile] < 0.9 * direct_cost,
        f"not profitable: expected a cost below {0.9 * direct_cost:.0f}; got {costs[tile]}",
    )
    _require_safe_weights(weights)
    context.require_no_decision(node.output)
    context.require_ours(node, up_to=Priority.FAST_ALGORITHM)
    layer = channels, filters, groups
    large_from = next(
        (
            n
            for n in range(1, MIN_COMPUTE_BOUND_ROWS)
            if estimate_winograd_cost(4, n, *layer) < estimate_winograd_cost(2, 4 * n, *layer)
        ),
        MIN_COMPUTE_BOUND_ROWS,
    )
    return op.node("WinogradConv", node.inputs, attrs | {"tile": tile, "large_from": large_from}, name=node.name).output


def _build_definition(op: Builder, node: Node) -> Value:
    window = {name: node.attrs.get(name) for name in ("auto_pad", "group", "pads")}
    return post_ops.spell_out(op, op.Conv(*map(node.optional, ("X", "W", "B")), **window), node)


WINOGRAD_CONV = Operator(
    "WinogradConv",
    _build_definition,
    inputs=["X", "W", "B?"],
    attributes=["tile", "large_from", *(f"{name}?" for name in (*WINDOW_ATTRIBUTES, "kernel_shape", "post_ops"))],
)
RULES = [_winograd]


@kernel("WinogradConv", dtypes=["float32"], priority=Priority.FAST_ALGORITHM)
def winograd_convolution(node: Node) -> Recipe:
    layer, tiling = (node.input("W"), node.optional("B")), {name: node.attrs[name] for name in ("tile", "large_from")}
    return layers.winograd_convolution(node.input("X"), layer, node.attrs, post_ops.operands(node), **tiling)
