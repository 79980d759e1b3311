"""Conv(image(FC(t)))                          ->  Conv(pointwise Conv(image(t)))
activation(tokens(Conv(x)))                 ->  tokens(FusedConv(x))
FC(tokens(depthwise Conv(x))) + a residual  ->  tokens(pointwise FusedConv(depthwise Conv(x)))

Hybrid networks reshape between images and token sequences, which is a view on channels-last data. As convolutions,
their FC layers can merge with adjacent layers, or be part of a chain that keeps the expanded rows in cache.
"""

import numpy as np

from opweld import (
    Array,
    Builder,
    Context,
    Node,
    Pattern,
    PatternBuilder,
    Priority,
    Value,
    dims,
    post_ops,
    require,
    rule,
)
from opweld_conv.operator import CHAINABLE_PRECISIONS, CONVOLUTIONS, is_pointwise, require_post_op_limit

SWAP_LAST_AXES = [0, 2, 1]


def _make_pointwise_weights(context: Context, fc: Node) -> Array:
    weights, bias = fc.input("weights").known_constant("the weight tensor"), fc.optional("bias")
    is_token_fc = fc.input("x").rank == 3 and fc.attrs["in_num_col_dims"] == 2 and "reshape" not in fc.attrs
    require(
        is_token_fc and weights.dtype == np.float32 and weights.size,
        f"expected a non-empty float32 FC on rank-3 tokens, without a reshape; got {fc.input('x')}",
    )
    require(
        bias is None or bias.known_constant("the bias").shape == weights.shape[1:],
        f"expected a bias of shape {weights.shape[1:]}; got {bias and bias.shape}",
    )
    context.require_ours(fc, up_to=Priority.PACKED_SPECIALIZED)
    return weights.T[:, :, None, None]


def _is_depthwise(conv: Node, context: Context) -> bool:
    """False at a precision whose FC kernels are not chainable."""
    shape = conv.input("W").shape or ()
    return shape[1:2] == (1,) and context.options.precision in CHAINABLE_PRECISIONS


def _reshape_with_channels(op: Builder, reshape: Node, x: Value, channels: int) -> Value:
    """Reshapes `x` as `reshape` does, with `channels` as the channel count."""
    target = reshape.input(1)
    if (sizes := target.ints) is not None:
        result = op.like(reshape, [x, [sizes[0], channels, *sizes[2:]]]).output
    else:
        parts = op.Slice(target, [0], [1]), [channels], op.Slice(target, [2], [4])
        result = op.like(reshape, [x, op.Concat(*parts, axis=0)]).output
    batch, _, *spatial_dims = reshape.output.known_shape()
    result.shape = (batch, channels, *spatial_dims)
    return result


def _require_flattened_image(image: Value, tokens: Value) -> None:
    """`tokens` is [batch, channels, pixels]."""
    shape, flat = image.known_shape(), tokens.known_shape()
    require(
        (len(shape), len(flat)) == (4, 3) and shape[:2] == flat[:2],
        f"expected tokens that flatten the spatial axes of {shape}; got {flat}",
    )


def _make_fc_conv_pattern(op: PatternBuilder) -> Pattern:
    flat = op.Transpose(op.FC(...).named("y"), perm=SWAP_LAST_AXES).named("flat")
    return op(CONVOLUTIONS, op.Reshape(flat, ...).named("image"), ...)


@rule(_make_fc_conv_pattern)
def _before_conv(op: Builder, node: Node, y: Value, flat: Value, image: Value, context: Context) -> Value | None:
    fc, reshape = y.producer, image.producer
    if not fc or not reshape or post_ops.operands(fc):
        return None
    fused_ops = fc.attrs.get("post_ops", ())
    if not _is_depthwise(node, context) and (fused_ops or not is_pointwise(node)):
        return None
    _require_flattened_image(image, flat)
    filters = _make_pointwise_weights(context, fc)
    x = _reshape_with_channels(op, reshape, op.Transpose(fc.input("x"), perm=SWAP_LAST_AXES), filters.shape[1])
    layer = op.FusedConv(x, filters, fc.optional("bias"), group=1, post_ops=fused_ops)
    return op.like(node, [layer, *node.inputs[1:]]).output


def _make_tokens_pattern(op: PatternBuilder) -> Pattern:
    return op.Transpose(op.Reshape(op(CONVOLUTIONS, ...).named("image"), ...).named("flat"), perm=SWAP_LAST_AXES).named(
        "tokens"
    )


@rule(lambda op: op(post_ops.OPERATORS, _make_tokens_pattern(op), ...))
def _activation(op: Builder, node: Node, image: Value, flat: Value, tokens: Value, context: Context) -> Value | None:
    conv, match = image.producer, post_ops.recognize(node, tokens, context)
    if not conv or not flat.producer or match is None or match[1] is not None or image.dtype != "float32":
        return None
    fused_ops = (*conv.attrs.get("post_ops", ()), match[0])
    require_post_op_limit(fused_ops)
    context.require_ours(conv)
    fused = op.node("FusedConv", conv.inputs, conv.attrs | {"post_ops": fused_ops}, name=conv.name).output
    return op.Transpose(op.like(flat.producer, [fused, flat.producer.input(1)]).output, perm=SWAP_LAST_AXES)


def _reshape_to_image(op: Builder, tokens: Value, like: Value) -> Value:
    """Reads the spatial shape upstream of size-preserving layers, so that their outputs gain no consumer."""
    batch, _, *spatial_dims = like.known_shape()
    while (conv := like.made_by(*CONVOLUTIONS)) and list((conv.input("X").shape or ())[2:]) == spatial_dims:
        like = conv.input("X")
    flat = op.Transpose(tokens, perm=SWAP_LAST_AXES)
    target = op.Concat(op.Shape(flat, end=2), op.Shape(like, start=2), axis=0)
    shape = (batch, flat.known_shape()[1], *spatial_dims)
    result = (
        op.Reshape(flat, static_target)
        if (static_target := dims.reshape_target(flat.shape, shape))
        else op.Reshape(flat, target, allowzero=1)
    )
    result.shape = shape
    return result


@rule(lambda op: op.FC(_make_tokens_pattern(op), ...))
def _after_depthwise(op: Builder, node: Node, image: Value, flat: Value, context: Context) -> Value | None:
    if not image.producer or not flat.producer or not _is_depthwise(image.producer, context):
        return None
    _require_flattened_image(image, flat)
    filters, operands = _make_pointwise_weights(context, node), post_ops.operands(node)
    require(
        all(operand.shape == node.output.shape for operand in operands),
        f"the FC's post-op operands must have shape {node.output.shape}, without broadcasting",
    )
    image_operands = [_reshape_to_image(op, operand, image) for operand in operands]
    layer = op.FusedConv(
        image, filters, node.optional("bias"), *image_operands, group=1, post_ops=node.attrs.get("post_ops")
    )
    return op.Transpose(_reshape_with_channels(op, flat.producer, layer, len(filters)), perm=SWAP_LAST_AXES)


RULES = [_before_conv, _activation, _after_depthwise]
