"""Concat(a, Resize(b), ...) along the channels,  a + Resize(b) + ...  ->  MergeMaps(a, b, ...)
BatchNormalization(Concat(Concat(a, b), c))                         ->  MergeMaps(a, b, c) with a scale and shift
the channel shuffle of Concat(a, b)                                 ->  MergeMaps(a, b) with join="zip"

No resized feature map is materialized. In a chain, a merge reads its producer's rows from the cache, and a
following pointwise convolution reads the merge's rows from there.
"""

import numpy as np

from opweld import Builder, Context, Decline, Node, Pattern, PatternBuilder, Priority, Value, post_ops, require, rule
from opweld_conv.folding import compute_scale_and_shift
from opweld_conv.merge_operator import Source, build_merge, get_channel_count, get_sources, make_resized_source
from opweld_conv.operator import CONVOLUTIONS, has_single_consumer, is_pointwise

MIN_CHANNELS = 8  # with fewer, most SIMD lanes are unused and the planar layout is faster
MAX_SOURCES = 64
_CHANNELS_LAST_OPS = (*CONVOLUTIONS, "SqueezeExcite", "MergeMaps")


def _make_source(context: Context, value: Value) -> Source:
    if resize := value.made_by("Resize"):
        try:
            return make_resized_source(context, value)
        except Decline as decline:
            context.decline(resize, str(decline))
    return Source(value)


def _require_channels_last(node: Node, sources: list[Source]) -> None:
    """MergeMaps accepts any layout, but is faster than the unfused operators only on channels-last tensors."""
    feeds_layer = any(user.op in _CHANNELS_LAST_OPS for user in node.output.users)
    require(
        feeds_layer or any(source.map.made_by(*_CHANNELS_LAST_OPS) for source in sources),
        "no producer or consumer is a convolution",
    )
    channels = min(source.channels for source in sources)
    require(channels >= MIN_CHANNELS, f"expected at least {MIN_CHANNELS} channels per input; got {channels}")


def is_channel_concat(concat: Node | None) -> bool:
    return concat is not None and concat.op == "Concat" and concat.output.rank == 4 and concat.attrs["axis"] % 4 == 1


def _flatten_concat(context: Context, concat: Node, include_shared: bool) -> list[Value]:
    """The inputs of `concat`, with nested Concats replaced by their inputs."""
    parts, pending = [], [concat.output]
    while pending:
        value = pending.pop()
        inner = value.producer
        if inner and is_channel_concat(inner) and (inner is concat or include_shared or has_single_consumer(value)):
            context.require_ours(inner, up_to=Priority.SPECIALIZED)
            pending += reversed(inner.operands)
        else:
            parts.append(value)
        require(len(parts) + len(pending) <= MAX_SOURCES, f"the Concat has more than {MAX_SOURCES} inputs")
    return parts


def _select_main_source(sources: list[Source]) -> int:
    """Prefers a source that a layer produces only for this merge, and then one that is not resized."""
    priorities = [
        (bool(x.made_by(*_CHANNELS_LAST_OPS)) and has_single_consumer(x), not target) for x, target, *_ in sources
    ]
    return max(reversed(range(len(sources))), key=priorities.__getitem__)


@rule(lambda op: op.Concat(...))
def _concat(op: Builder, node: Node, context: Context) -> Value | None:
    if not is_channel_concat(node) or node.output.dtype != "float32":
        return None
    sources = [_make_source(context, part) for part in _flatten_concat(context, node, include_shared=False)]
    _require_channels_last(node, sources)
    return build_merge(op, sources, "concat", main=_select_main_source(sources))


@rule(lambda op: op.BatchNormalization(op.Concat(...).named("concatenated").shared(), ...))
def _normalized_concat(op: Builder, node: Node, concatenated: Value, context: Context) -> Value | None:
    """Each DenseNet layer reads all earlier feature maps directly, which removes the growing Concats."""
    if not concatenated.producer or not is_channel_concat(concatenated.producer):
        return None
    context.require_ours(node, up_to=Priority.SPECIALIZED)
    sources = [Source(part) for part in _flatten_concat(context, concatenated.producer, include_shared=True)]
    _require_channels_last(node, sources)
    with np.errstate(over="ignore"):
        affine = tuple(
            x.astype(np.float32) for x in compute_scale_and_shift(node, sum(source.channels for source in sources))
        )
    return build_merge(op, sources, "concat", affine=affine)


def _make_shuffle_pattern(op: PatternBuilder, a: Pattern, b: Pattern) -> Pattern:
    grouped = op.Reshape(op.Concat(a, b).named("concatenated"), ...).named("grouped")
    return op.Reshape(op.Transpose(grouped, perm=[0, 2, 1, 3, 4]), ...)


@rule(_make_shuffle_pattern)
def _shuffled_concat(
    op: Builder, node: Node, a: Value, b: Value, concatenated: Value, grouped: Value, context: Context
) -> Value | None:
    if not concatenated.producer or not is_channel_concat(concatenated.producer):
        return None
    batch, _, *spatial_dims = concatenated.known_shape()
    is_shuffle = (
        grouped.shape == (batch, 2, get_channel_count(a), *spatial_dims) and node.output.shape == concatenated.shape
    )
    require(
        is_shuffle and get_channel_count(a) == get_channel_count(b),
        f"expected a channel shuffle of 2 equal groups; got a Reshape to {grouped.shape}",
    )
    context.require_ours(concatenated.producer, up_to=Priority.SPECIALIZED)
    sources = [Source(a), Source(b)]
    _require_channels_last(node, sources)
    return build_merge(op, sources, "zip", main=_select_main_source(sources))


def _get_sum_sources(context: Context, value: Value) -> list[Source]:
    inner = value.made_by("MergeMaps")
    if inner and has_single_consumer(value) and inner.attrs.get("broadcasts") and not inner.attrs.get("post_ops"):
        return get_sources(inner)
    return [Source(value)]


def _build_resized_sum(context: Context, node: Node, x: Value, resized: Value) -> Value:
    last = make_resized_source(context, resized)
    sources = [*([_make_source(context, x)] if x.made_by("Resize") else _get_sum_sources(context, x)), last]
    leading_dims = {source.map.known_shape()[:2] for source in sources}
    require(
        len(leading_dims) == 1 and x is not resized,
        f"expected distinct addends with equal batch and channel dimensions; got {leading_dims}",
    )
    _require_channels_last(node, sources)
    return build_merge(context.op, sources, "sum", broadcasts=1)


@rule(lambda op, x: x + op.Resize(...).named("resized"))
def _sum(node: Node, x: Value, resized: Value, context: Context) -> Value:
    context.require_ours(node, up_to=Priority.SPECIALIZED)
    return _build_resized_sum(context, node, x, resized)


@rule(lambda op: op.FusedConv(...))
def _lateral(op: Builder, node: Node, context: Context) -> Value | None:
    """Moves a pointwise convolution's `add` post-op with a resized operand into a MergeMaps."""
    fused_ops, operands = node.attrs.get("post_ops", ()), post_ops.operands(node)
    binary_indices = [index for index, post_op in enumerate(fused_ops) if post_op.kind in post_ops.BINARY]
    if (
        not operands
        or not operands[-1].made_by("Resize")
        or fused_ops[binary_indices[-1]].kind != "add"
        or not is_pointwise(node)
    ):
        return None
    context.require_ours(node)
    conv_output = op.like(node, node.inputs[:-1], post_ops=fused_ops[: binary_indices[-1]]).output
    conv_output.shape = node.output.shape
    total = _build_resized_sum(context, node, conv_output, operands[-1]).producer
    assert total
    return op.like(total, post_ops=fused_ops[binary_indices[-1] + 1 :]).output


def _require_post_op_support(merge: Node) -> None:
    require(merge.attrs["join"] != "zip", "MergeMaps with join='zip' does not support post-ops")


RULES = [
    _concat,
    _normalized_concat,
    _shuffled_concat,
    _sum,
    _lateral,
    post_ops.absorb(["MergeMaps"], check=_require_post_op_support),
]
