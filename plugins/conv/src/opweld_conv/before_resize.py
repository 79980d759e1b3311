"""Conv(Concat(a, Resize(b), ...))  ->  Conv(a) + Conv(Resize(b)) + ...,  each with its slice of the weights
pointwise Conv(Resize(b))        ->  Resize(pointwise Conv(b))
Conv(Resize(b))                  ->  the sum, over the kernel positions, of shift(Resize(pointwise Conv(b)))

A Resize mixes pixels and a pointwise convolution mixes channels, so they commute. The multiplications then run
at the low resolution. One MergeMaps does all the resizing, shifting and adding, and pads with zeros as the Conv did.
"""

import math
from typing import Any

import numpy as np

from opweld import Array, Builder, Context, Decline, Node, PostOp, Priority, Value, dims, post_ops, require, rule
from opweld_conv.merge_operator import (
    Source,
    build_merge,
    get_channel_count,
    get_explicit_window,
    make_bias_affine,
    make_resized_source,
)
from opweld_conv.merge_rules import is_channel_concat
from opweld_conv.operator import CONVOLUTIONS, is_pointwise, is_transposed, require_post_op_limit
from opweld_native.costs import INTERPOLATION_COST, MEMORY_COST, estimate_convolution_cost, round_up_channels

MAX_KERNEL_SIZE = 7
DEFAULT_AREA_RATIO = 4  # assumed for a feature map that is resized to another's dynamic size
_TAPS_PER_AXIS = {"nearest": 1, "linear": 2, "cubic": 4}


def _compute_area_ratio(source: Source) -> float | None:
    """The Resize's output pixels per input pixel, or None if that is unknown."""
    assert source.target
    if source.target.dtype == "float32":
        return float(source.target.known_constant().prod())
    output_area = dims.multiply_dims(source.target.items or [dims.make_unknown()])
    input_area = dims.multiply_dims(source.map.known_shape()[2:])
    if isinstance(output_area, int) and isinstance(input_area, int):
        return output_area / max(input_area, 1)
    return quotient if isinstance(quotient := dims.divide_exactly(output_area, input_area), int) else None


def _require_profitable(source: Source, filters: int, window: list[int]) -> float:
    """Declines unless convolving first is cheaper. Returns the Resize's area ratio."""
    area_ratio, kernel_area, channels = _compute_area_ratio(source), math.prod(window), source.channels
    assert source.target
    # A wrong default costs a pointwise convolution little time.
    if area_ratio is None and kernel_area == 1 and source.target.ints is None:
        area_ratio = DEFAULT_AREA_RATIO
    if area_ratio is None or not area_ratio > 1:
        raise Decline(f"expected a Resize with a known area ratio above 1; got {area_ratio}")
    tap_count = _TAPS_PER_AXIS.get(source.resize["mode"], 1) * (window[1] + kernel_area / math.sqrt(area_ratio))
    matmul_cost = (
        estimate_convolution_cost(channels, filters * kernel_area) + MEMORY_COST / 2 * filters * kernel_area
    ) / area_ratio
    cost = matmul_cost + round_up_channels(filters) * INTERPOLATION_COST * tap_count + MEMORY_COST / 2 * filters
    unfused_cost = estimate_convolution_cost(channels, filters, window) + MEMORY_COST * channels
    require(cost < unfused_cost, f"not profitable: expected a cost below {unfused_cost:.0f}; got {cost:.0f}")
    return area_ratio


def _convolve_before_resize(op: Builder, source: Source, weights: Array, window: dict[str, Any]) -> Source:
    pointwise_weights = weights.transpose(2, 3, 0, 1).reshape(-1, source.channels, 1, 1)
    return source._replace(map=op.Conv(source.map, np.ascontiguousarray(pointwise_weights)), window=window)


@rule(lambda op: op(CONVOLUTIONS, op(["Resize", "Concat"], ...).named("x"), ...))
def _before_resize(op: Builder, node: Node, x: Value, context: Context) -> Value | None:
    assert x.producer
    concat_inputs = x.producer.operands if is_channel_concat(x.producer) else [x]
    if is_transposed(node) or not any(value.made_by("Resize") for value in concat_inputs):
        return None
    weights = node.input("W").known_constant("the weight tensor")
    channel_counts = [get_channel_count(value) for value in concat_inputs]
    require(
        weights.ndim == 4 and weights.size and weights.dtype == np.float32,
        f"expected non-empty float32 weights of rank 4; got {weights.dtype}{list(weights.shape)}",
    )
    filters, input_channels, *kernel_shape = weights.shape
    window = {} if is_pointwise(node) else get_explicit_window(node, kernel_shape)
    require(
        not window or 1 < max(kernel_shape) <= MAX_KERNEL_SIZE,
        f"expected a largest kernel size of 2 to {MAX_KERNEL_SIZE}; got {kernel_shape}",
    )
    require(
        input_channels == sum(channel_counts),
        f"expected weights for {sum(channel_counts)} input channels; got {input_channels}",
    )
    context.require_ours(node)
    context.require_ours(x.producer, up_to=Priority.SPECIALIZED)
    context.require_no_decision(node.output)

    moved, remaining, refusal = [], [], None
    split_weights = np.split(weights, np.cumsum(channel_counts)[:-1], axis=1)
    for value, weight_slice in zip(concat_inputs, split_weights, strict=True):
        if value.made_by("Resize"):
            try:
                source = make_resized_source(context, value)
                area_ratio = _require_profitable(source, filters, kernel_shape)
                moved.append((area_ratio, _convolve_before_resize(op, source, weight_slice, window)))
                continue
            except Decline as decline:
                refusal = decline
        remaining.append((value, weight_slice))
    require(moved, str(refusal))
    # The largest feature map comes first, because a chain streams the first source through the cache.
    sources = [source for _, source in sorted(moved, key=lambda item: item[0])]
    fused_ops, operands, bias = node.attrs.get("post_ops", ()), post_ops.operands(node), node.optional("B")
    if not remaining:
        return build_merge(op, sources, "sum", operands, affine=make_bias_affine(node, filters), post_ops=fused_ops)
    maps, weight_slices = zip(*remaining, strict=True)
    conv_inputs = [op.Concat(*maps, axis=1) if len(maps) > 1 else maps[0], np.concatenate(weight_slices, axis=1), bias]
    if not window:
        return build_merge(op, [Source(op.Conv(*conv_inputs)), *sources], "sum", operands, post_ops=fused_ops)
    fused_ops = (PostOp("add"), *fused_ops)
    require_post_op_limit(fused_ops)
    addend = build_merge(op, sources, "sum")
    addend.shape = node.output.shape
    return op.FusedConv(*conv_inputs, addend, *operands, group=1, **window, post_ops=fused_ops)


RULES = [_before_resize]
