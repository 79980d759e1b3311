"""Reshape(Transpose(MatMul(a, b)))  ->  a matmul that writes through strides
MatMul(Transpose(Reshape(a)), b)  ->  a matmul that reads through strides, on either side
a scalar factor anywhere          ->  alpha
an add or an activation after it  ->  a post-op
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opweld import Builder, Context, Node, Pattern, PatternBuilder, Rule, Value, dims, post_ops, require, rule
from opweld_matmul_transpose_reshape.operator import FIRST_TARGET, FIXED_INPUT_COUNT, PERMS, RESULT

MATMUL_OPS = ("MatMul", "FusedMatMul")


def _update_matmul(op: Builder, matmul: Node, inputs: Mapping[int, Value], **attrs: Any) -> Value:
    merged = [inputs.get(index, matmul.optional(index)) for index in range(max(FIXED_INPUT_COUNT, len(matmul.inputs)))]
    return op.FusedMatMul(*merged, **(matmul.attrs | attrs))


def _get_reshape_target(reshape: Node) -> Value:
    """Prefers a constant, because a computed target may depend on values that the fusion removes."""
    constant = dims.reshape_target(reshape.input(0).shape, reshape.output.shape)
    if constant is not None:
        return Value.of(np.array(constant, np.int64))
    require(not reshape.attrs["allowzero"], "a Reshape with a dynamic target must have allowzero=0; got 1")
    return reshape.input(1)


def _fold_scale(context: Context, scaling: Node, x: Value, matmul: Node) -> float | None:
    """The alpha of `matmul` after folding in the scaling of x, or None if `scaling` is no scalar multiplication."""
    match = post_ops.recognize(scaling, x, context)
    if match is None or match[0].kind != "linear" or match[0].beta != 0:
        return None
    alpha: float = matmul.attrs.get("alpha", 1.0) * match[0].alpha
    # The factor moves across the accumulation, which must not overflow or underflow as a result.
    require(1e-12 < abs(alpha) < 1e12, f"the magnitude of alpha must be between 1e-12 and 1e12; got {alpha:g}")
    if x is not matmul.output or "alpha" in matmul.attrs:
        context.require_free_rounding(scaling.output if x is matmul.output else matmul.output, match[0].alpha)
    return alpha


def _make_operand_rules(side: int) -> list[Rule]:
    def make_pattern(inner: Callable[[PatternBuilder, Pattern], Pattern]) -> Callable[..., Pattern]:
        return lambda op, x, other: op(MATMUL_OPS, *[other][:side], inner(op, x).named("operand"), ...)

    @rule(make_pattern(lambda op, x: op.Transpose(x)))
    def _operand_transpose(op: Builder, node: Node, x: Value, operand: Value) -> Value | None:
        if node.optional(FIRST_TARGET + side) or operand.producer is None or operand.shape is None:
            return None
        inner = operand.producer.attrs["perm"]
        perm = [inner[axis] for axis in node.attrs.get(PERMS[side], range(len(inner)))]
        return _update_matmul(op, node, {side: x}, **{PERMS[side]: perm})

    @rule(make_pattern(lambda op, x: op.Reshape(x, ...)))
    def _operand_reshape(op: Builder, node: Node, x: Value, operand: Value) -> Value | None:
        if node.optional(FIRST_TARGET + side) or PERMS[side] not in node.attrs or operand.producer is None:
            return None
        return _update_matmul(op, node, {side: x, FIRST_TARGET + side: _get_reshape_target(operand.producer)})

    @rule(make_pattern(lambda op, x: op(["Mul", "Div"], x, ...)))
    def _operand_scale(op: Builder, node: Node, x: Value, operand: Value, context: Context) -> Value | None:
        alpha = operand.producer and _fold_scale(context, operand.producer, x, node)
        return _update_matmul(op, node, {side: x}, alpha=alpha) if alpha else None

    return [_operand_transpose, _operand_reshape, _operand_scale]


def _get_fusible_producer(matmul: Value) -> Node | None:
    """The producer of `matmul`, unless it already has a result reshape or a binary post-op."""
    node = matmul.producer
    return None if node is None or node.optional(FIRST_TARGET + RESULT) or post_ops.operands(node) else node


@rule(lambda op: op.Transpose(op(MATMUL_OPS, ...).named("matmul")))
def _result_transpose(op: Builder, node: Node, matmul: Value) -> Value | None:
    producer = _get_fusible_producer(matmul)
    if producer is None or node.output.shape is None:
        return None
    inner = producer.attrs.get("result_perm", range(len(node.output.shape)))
    return _update_matmul(op, producer, {}, result_perm=[inner[axis] for axis in node.attrs["perm"]])


@rule(lambda op: op.Reshape(op.FusedMatMul(...).named("matmul"), ...))
def _result_reshape(op: Builder, node: Node, matmul: Value) -> Value | None:
    producer = _get_fusible_producer(matmul)
    if producer is None or "result_perm" not in producer.attrs:
        return None
    return _update_matmul(op, producer, {FIRST_TARGET + RESULT: _get_reshape_target(node)})


@rule(lambda op: op(["Mul", "Div"], op(MATMUL_OPS, ...).named("matmul"), ...))
def _result_scale(op: Builder, node: Node, matmul: Value, context: Context) -> Value | None:
    producer = matmul.producer
    if producer is None or producer.attrs.get("post_ops"):
        return None
    alpha = _fold_scale(context, node, matmul, producer)
    return _update_matmul(op, producer, {}, alpha=alpha) if alpha else None


LAYOUT_RULES = [*_make_operand_rules(0), *_make_operand_rules(1), _result_transpose, _result_reshape, _result_scale]
POST_OP_RULES = [post_ops.absorb(MATMUL_OPS, fused_op="FusedMatMul")]
