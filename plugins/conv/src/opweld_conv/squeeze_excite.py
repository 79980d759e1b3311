"""x * excite(squeeze(mean of x over its pixels)),  also with x added  ->  SqueezeExcite(x)

`squeeze` and `excite` are pointwise convolutions with their activations. Where x is itself a pointwise convolution
that expands t's channels, mean(x) = Conv(mean(t)), so the gate is computed first and x is written only once:

SqueezeExcite(Conv(t))  ->  FusedConv(t) with the post-op * excite(squeeze(Conv(mean of t)))
"""

from opweld import (
    Builder,
    Node,
    Operator,
    Pattern,
    PatternBuilder,
    PostOp,
    Value,
    like_first_input,
    post_ops,
    require,
    rule,
)
from opweld_conv.operator import CONVOLUTIONS, has_single_consumer, is_pointwise


def _build_gate(op: Builder, node: Node, means: Value) -> Value:
    for name in ("squeeze", "excite"):
        inputs = [means, node.input(f"{name}_weights"), node.optional(f"{name}_bias")]
        means = op.FusedConv(*inputs, group=1, post_ops=node.attrs[f"{name}_post_ops"])
    return means


def _build_definition(op: Builder, node: Node) -> Value:
    return op.Mul(node.input(0), _build_gate(op, node, op.GlobalAveragePool(node.input(0))))


SQUEEZE_EXCITE = Operator(
    "SqueezeExcite",
    _build_definition,
    like_first_input,
    inputs=["x", "squeeze_weights", "squeeze_bias?", "excite_weights", "excite_bias?"],
    attributes=["squeeze_post_ops", "excite_post_ops"],
)


def _make_pattern(op: PatternBuilder, x: Pattern, axes: Pattern) -> Pattern:
    means = op.one_of(op.GlobalAveragePool(x), op.ReduceMean(x, axes, keepdims=1).named("reduced"))
    return x * op(CONVOLUTIONS, op(CONVOLUTIONS, means, ...).named("squeezed"), ...).named("gate")


@rule(_make_pattern)
def _squeeze_excite(
    op: Builder, x: Value, squeezed: Value, gate: Value, reduced: Value | None, axes: Value | None
) -> Value:
    squeeze, excite = squeezed.producer, gate.producer
    assert squeeze
    assert excite
    if reduced:
        rank = len(x.known_shape())
        reduced_axes = sorted(axis % rank for axis in (axes and axes.ints) or ())
        require(reduced_axes == list(range(2, rank)), f"expected a mean over all spatial axes; got axes {reduced_axes}")
    require(
        is_pointwise(squeeze) and is_pointwise(excite),
        "the gate's convolutions must be 1x1, without groups, strides or padding",
    )
    require(
        not post_ops.operands(squeeze) + post_ops.operands(excite),
        "the gate's convolutions must have no binary post-ops",
    )
    gate_count, channels = excite.input(1).known_shape()[0], squeeze.input(1).known_shape()[1]
    require(gate_count == channels, f"expected one gate per channel ({channels}); got {gate_count}")
    return op.SqueezeExcite(
        x,
        *(conv.optional(index) for conv in (squeeze, excite) for index in (1, 2)),
        squeeze_post_ops=squeeze.attrs.get("post_ops", ()),
        excite_post_ops=excite.attrs.get("post_ops", ()),
    )


@rule(lambda op, x: x + op.SqueezeExcite(x, ...).named("gated"))
def _shortcut(op: Builder, gated: Value) -> Value:
    assert gated.producer
    return op.like(
        gated.producer, excite_post_ops=(*gated.producer.attrs["excite_post_ops"], PostOp("linear", 1, 1))
    ).output


@rule(lambda op: op.SqueezeExcite(op.Conv(...).named("x").shared(), ...))
def _gate_first(op: Builder, node: Node, x: Value) -> Value | None:
    conv = x.producer
    if conv is None or not is_pointwise(conv) or not has_single_consumer(x):
        return None
    filters, channels = conv.input(1).known_shape()[:2]
    if not isinstance(filters, int) or not isinstance(channels, int) or filters <= channels:
        return None
    means = op.like(conv, [op.GlobalAveragePool(conv.input(0)), *conv.inputs[1:]]).output
    inputs = [conv.input(0), conv.input(1), conv.optional(2), _build_gate(op, node, means)]
    return op.node("FusedConv", inputs, conv.attrs | {"post_ops": (PostOp("mul"),)}, name=conv.name).output


RULES = [_squeeze_excite, _shortcut, _gate_first]
