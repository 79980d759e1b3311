"""BatchNormalization(Conv(x)),  Conv(x) * scale,  Conv(x) + shift  ->  Conv(x) with folded weights and bias
Conv(Pad(x) with zeros)  ->  Conv(x) with larger pads

A scale or shift is one constant, or one per channel. All rules but the Pad's also apply to ConvTranspose.
"""

import numpy as np

from opweld import Array, Builder, Context, Node, Pattern, PatternBuilder, Value, has_round_numbers, require, rule
from opweld_conv.operator import get_bias

_UNFUSED_OPS = ("Conv", "ConvTranspose")


def _get_filter_count(conv: Node) -> int:
    weights = conv.input(1).known_constant("the weight tensor")
    require(weights.dtype == np.float32, f"expected element type float32; got {weights.dtype}")
    require(
        weights.ndim > 2 and weights.size and len(weights) % conv.attrs["group"] == 0,
        f"weights of shape {weights.shape} are invalid for group={conv.attrs['group']}",
    )
    return int(weights.shape[1] * conv.attrs["group"] if conv.op == "ConvTranspose" else len(weights))


def _scale_weights(conv: Node, scale: Array) -> Array:
    weights = conv.input(1).known_constant()
    if conv.op == "Conv":
        return np.asarray(weights * scale.reshape(-1, *[1] * (weights.ndim - 1)))
    groups = conv.attrs["group"]
    grouped = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1)
    return np.asarray(grouped * scale.reshape(groups, 1, -1, 1)).reshape(weights.shape)


def _fold_affine(op: Builder, conv: Node, scale: Array | None, shift: Array | float = 0.0) -> Value:
    """conv * scale + shift, where `scale` and `shift` have one element per channel."""
    bias = get_bias(conv, filter_count := _get_filter_count(conv))
    bias = np.zeros(filter_count) if bias is None else bias
    with np.errstate(all="ignore"):
        weights = conv.input(1) if scale is None else Value.of(_scale_weights(conv, scale.astype(np.float32)))
        bias = (bias.astype(np.float64) * (1 if scale is None else scale) + shift).astype(np.float32)
    is_finite = np.isfinite(bias).all() and (scale is None or np.isfinite(weights.known_constant()).all())
    require(is_finite, "the folded weights or bias would not be finite in float32")
    return op.like(conv, [conv.input(0), weights, bias]).output


def compute_scale_and_shift(norm: Node, channels: int) -> tuple[Array, Array]:
    """The per-channel scale and shift of a BatchNormalization, in float64."""
    require(not norm.attrs["training_mode"], "expected BatchNormalization with training_mode=0; got 1")
    parameters = [
        norm.input(index).known_constant("a BatchNormalization parameter").astype(np.float64) for index in range(1, 5)
    ]
    shapes = {parameter.shape for parameter in parameters}
    require(shapes == {(channels,)}, f"expected BatchNormalization parameters of shape ({channels},); got {shapes}")
    gamma, beta, mean, variance = parameters
    with np.errstate(all="ignore"):
        scale = gamma / np.sqrt(variance + norm.attrs["epsilon"])
        return scale, beta - mean * scale


@rule(lambda op: op.BatchNormalization(op(_UNFUSED_OPS, ...).named("y"), ...))
def _batch_norm(op: Builder, node: Node, y: Value, context: Context) -> Value:
    assert y.producer
    scale, shift = compute_scale_and_shift(node, _get_filter_count(y.producer))
    if has_round_numbers(y.producer.input(1).known_constant()):  # the sums may be exact
        context.require_free_rounding(node.output)
    return _fold_affine(op, y.producer, scale, shift)


def _make_arithmetic_pattern(op: PatternBuilder, c: Pattern) -> Pattern:
    y = op(_UNFUSED_OPS, ...).named("y")
    return op.one_of(op(["Add", "Sub", "Mul", "Div"], y, c), c - y)


@rule(_make_arithmetic_pattern)
def _scale_or_shift(op: Builder, node: Node, y: Value, c: Value, context: Context) -> Value | None:
    conv, is_left_operand = y.producer, node.input(0) is y
    if conv is None or c.constant is None:
        return None
    channels, rank = _get_filter_count(conv), len(conv.input(1).known_shape())
    shape = (1,) * (rank - c.constant.ndim) + c.constant.shape
    is_per_channel = len(shape) == rank and shape[1] in (1, channels) and c.constant.size == shape[1]
    require(is_per_channel, f"expected a scalar or per-channel constant; got shape {c.constant.shape}")
    vector = np.broadcast_to(c.constant.reshape(-1), channels).astype(np.float64)
    if node.op in ("Mul", "Div"):
        context.require_free_rounding(node.output, vector)
    elif conv.optional(2):  # two additions would become one
        context.require_free_rounding(node.output)
    if node.op == "Add":
        return _fold_affine(op, conv, None, vector)
    if node.op == "Sub":
        return (
            _fold_affine(op, conv, None, -vector)
            if is_left_operand
            else _fold_affine(op, conv, np.full(channels, -1.0), vector)
        )
    with np.errstate(all="ignore"):
        return _fold_affine(op, conv, vector if node.op == "Mul" else 1 / vector)


@rule(lambda op, x, pads, pad_value, axes: op.Conv(op.Pad(x, pads, pad_value, axes).named("padded"), ...))
def _zero_pad(
    op: Builder, node: Node, x: Value, padded: Value, pads: Value, pad_value: Value | None, axes: Value | None
) -> Value:
    assert padded.producer
    mode, constant = padded.producer.attrs["mode"], pad_value.scalar if pad_value else 0
    require(mode == "constant" and constant == 0, f"expected zero padding; got mode {mode!r}, value {constant}")
    require(
        node.attrs["auto_pad"] in ("NOTSET", "VALID"),
        f"expected auto_pad NOTSET or VALID; got {node.attrs['auto_pad']}",
    )
    rank = len(node.input(1).known_shape())
    padded_axes = axes.known_constant("the Pad's axes input") if axes else np.arange(rank)
    amounts = pads.known_constant("the Pad's pads input")
    require(
        amounts.size == 2 * padded_axes.size and all(-rank <= axis < rank for axis in padded_axes),
        f"pads {amounts} and axes {padded_axes} are invalid for rank {rank}",
    )
    extra_pads = np.zeros((2, rank), np.int64)
    extra_pads[:, padded_axes] = amounts.reshape(2, -1)
    require(not extra_pads[:, :2].any(), f"expected no batch or channel padding; got pads {amounts}")
    require(extra_pads.min() >= 0, f"expected non-negative pads; got {amounts}")
    conv_pads = node.attrs.get("pads") if node.attrs["auto_pad"] == "NOTSET" else None
    require(not conv_pads or len(conv_pads) == 2 * (rank - 2), f"expected {2 * (rank - 2)} Conv pads; got {conv_pads}")
    total_pads = (extra_pads[:, 2:].ravel() + (conv_pads or 0)).tolist()
    return op.like(node, [x, *node.inputs[1:]], pads=total_pads, auto_pad="NOTSET").output


RULES = [_batch_norm, _scale_or_shift, _zero_pad]
