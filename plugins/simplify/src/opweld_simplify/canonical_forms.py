"""GELU, swish, hard-swish, mish, LayerNorm, GroupNorm and (log-)softmax, decomposed  ->  ONNX's operator
x / constant  ->  x * (1 / constant)
"""

import math
from typing import cast

import numpy as np

from opweld import Builder, Context, Node, Pattern, PatternBuilder, Value, dims, require, rule


def _require_float32(x: Value) -> Value:
    # Constants match to float32's precision, and only float32 has fast kernels for the results.
    require(x.dtype == "float32", f"the element type is {x.dtype}; expected float32")
    return x


def _match_half_product(op: PatternBuilder, x: Pattern, gate: Pattern) -> Pattern:
    return op.one_of(x * gate * 0.5, x * 0.5 * gate, x * (gate * 0.5))


def _match_erf(op: PatternBuilder, x: Pattern) -> Pattern:
    return _match_half_product(op, x, op.Erf(op.one_of(x / math.sqrt(2), x * math.sqrt(0.5))) + 1.0)


@rule(_match_erf)
def _gelu(op: Builder, x: Value) -> Value:
    return op.Gelu(_require_float32(x))


def _match_tanh(op: PatternBuilder, x: Pattern) -> Pattern:
    scale, weight = math.sqrt(2 / math.pi), 0.044715
    cubic = op.one_of(op.one_of(x**3.0, x * x * x) * weight, x * weight * x * x)
    factored = op.one_of(x * weight * x, x * x * weight) + 1.0
    return _match_half_product(op, x, op.Tanh(op.one_of((x + cubic) * scale, x * scale * factored)) + 1.0)


@rule(_match_tanh)
def _gelu_tanh(op: Builder, x: Value) -> Value:
    return op.Gelu(_require_float32(x), approximate="tanh")


@rule(lambda op, x, alpha: x * op.Sigmoid(op.one_of(x, x * alpha)))
def _swish(op: Builder, x: Value, alpha: Value | None) -> Value | None:
    if alpha is not None and (alpha.scalar is None or not dims.fits(alpha.shape, x.shape)):
        return None
    return op.Swish(_require_float32(x), alpha=1.0 if alpha is None else alpha.scalar)


def _match_hard_swish(op: PatternBuilder, x: Pattern) -> Pattern:
    gate = op.Clip(x + 3.0, 0.0, 6.0)
    return op.one_of(x * gate / 6.0, x * gate * (1 / 6), x * (gate / 6.0), x * (gate * (1 / 6)))


@rule(_match_hard_swish)
def _hard_swish(op: Builder, node: Node, x: Value, context: Context) -> Value:
    context.require_no_decision(node.output)
    return op.HardSwish(_require_float32(x))


@rule(lambda op, x: x * op.HardSigmoid(x, beta=0.5).named("gate"))
def _hard_sigmoid_gate(op: Builder, x: Value, gate: Value) -> Value | None:
    assert gate.producer
    return (
        op.HardSwish(_require_float32(x)) if math.isclose(gate.producer.attrs["alpha"], 1 / 6, rel_tol=1e-6) else None
    )


@rule(lambda op, x: x * op.Tanh(op.Softplus(x)))
def _mish(op: Builder, x: Value) -> Value:
    return op.Mish(_require_float32(x))


def _match_layer_norm(op: PatternBuilder, x: Pattern, epsilon: Pattern, axes: Pattern, second_axes: Pattern) -> Pattern:
    centered = x - op.ReduceMean(x, axes, keepdims=1)
    deviation = op.Sqrt(op.ReduceMean(op.one_of(centered**2.0, centered * centered), second_axes, keepdims=1) + epsilon)
    return op.one_of(centered / deviation, centered * op.one_of(op.Reciprocal(deviation), 1.0 / deviation))


@rule(_match_layer_norm)
def _layer_norm(
    op: Builder, node: Node, context: Context, x: Value, epsilon: Value, axes: Value | None, second_axes: Value | None
) -> Value:
    shape = _require_float32(x).known_shape()
    first, second = (sorted(axis % len(shape) for axis in (item and item.ints) or ()) for item in (axes, second_axes))
    require(
        first and first == second == list(range(first[0], len(shape))),
        f"the means are not over the last axes: got axes {first} and {second} at rank {len(shape)}",
    )
    require(
        epsilon.scalar is not None and dims.fits(epsilon.shape, shape), f"epsilon is not one constant; got {epsilon}"
    )
    context.require_no_decision(node.output)
    ones = np.ones(dims.static(shape[first[0] :]) or (), np.float32)
    return op.LayerNormalization(x, ones, axis=first[0] - len(shape), epsilon=epsilon.scalar)


@rule(lambda op, x, scale, c: op(["Mul", "Add"], op.LayerNormalization(x, scale).named("normalized"), c))
def _layer_norm_parameter(op: Builder, node: Node, x: Value, scale: Value, c: Value, normalized: Value) -> Value | None:
    norm = normalized.producer
    if norm is None or len(norm.outputs) > 1 or x.shape is None or c.shape != x.shape[norm.attrs["axis"] :]:
        return None
    if node.op == "Add":
        return op.like(norm, [x, scale, c]).output
    return op.like(norm, [x, c]).output if scale.constant is not None and (scale.constant == 1).all() else None


def _match_group_norm(op: PatternBuilder, x: Pattern, scale: Pattern, shift: Pattern) -> Pattern:
    return op.Reshape(op.InstanceNormalization(op.Reshape(x, ...), scale, shift).named("groups"), ...)


@rule(_match_group_norm)
def _group_norm(op: Builder, node: Node, x: Value, scale: Value, shift: Value, groups: Value) -> Value:
    """As PyTorch exports it. On channels-last data both Reshapes would copy."""
    assert groups.producer
    shape, grouped = _require_float32(x).known_shape(), groups.known_shape()
    require(
        len(shape) > 2 and node.output.shape == shape and grouped[0] == shape[0],
        f"the groups are not of channels: {shape} is reshaped to {grouped} and then to {node.output.shape}",
    )
    scales, shifts = scale.known_constant(), shift.known_constant()
    size = dims.divide_exactly(shape[1], scales.size)
    require(
        isinstance(size, int) and scales.shape == shifts.shape == grouped[1:2],
        f"the groups are not of channels: got {shape[1]} channels, groups {grouped} and scales {scales.shape}",
    )
    parameters = (np.repeat(item, cast(int, size)) for item in (scales, shifts))
    return op.GroupNormalization(x, *parameters, num_groups=scales.size, epsilon=groups.producer.attrs["epsilon"])


def _match_softmax(op: PatternBuilder, x: Pattern, axes: Pattern, second_axes: Pattern) -> Pattern:
    shifted = x - op.ReduceMax(x, axes, keepdims=1)
    weights = op.Exp(shifted)
    total = op.ReduceSum(weights, second_axes, keepdims=1)
    return op.one_of(weights / total, shifted - op.Log(total))


@rule(_match_softmax)
def _softmax(
    op: Builder, node: Node, context: Context, x: Value, axes: Value | None, second_axes: Value | None
) -> Value:
    first, second = ((item and item.ints) or [] for item in (axes, second_axes))
    require(
        len(first) == 1 and first == second,
        f"ReduceMax has axes {first} and ReduceSum {second}; expected the same axis in both",
    )
    context.require_no_decision(node.output)
    return op.node("Softmax" if node.op == "Div" else "LogSoftmax", [x], {"axis": first[0]}).output


@rule(lambda op, x, divisor: x / divisor)
def _scale(op: Builder, node: Node, x: Value, divisor: Value, context: Context) -> Value | None:
    if x.dtype != "float32" or divisor.scalar is None or not 1e-30 < abs(divisor.scalar) < 1e30:
        return None
    context.require_free_rounding(node.output, divisor.scalar)
    return op.Mul(x, np.asarray(np.float32(1) / divisor.known_constant()))


RULES = [
    _gelu,
    _gelu_tanh,
    _swish,
    _hard_swish,
    _hard_sigmoid_gate,
    _mish,
    _layer_norm,
    _layer_norm_parameter,
    _group_norm,
    _softmax,
    _scale,
]
