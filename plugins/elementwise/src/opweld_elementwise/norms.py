"""x / Expand(norm), x / Unsqueeze(norm), LpNormalization(x)  ->  x * Reciprocal(norm)

These are the forms in which exporters write an L2 normalization. The result joins one chain with its reduction, and
divides once per row.
"""

import numpy as np

from opweld import ELEMENTWISE, Builder, Context, Node, Priority, Value, dims, require, rule
from opweld_native.elementwise import REDUCTIONS

MIN_EPSILON = 1e-37  # its reciprocal is finite


def _trace_scalar_ops(value: Value) -> list[Node]:
    """The producers of `value`, last first, up to the first one that is not an element-wise function of one tensor."""
    nodes = []
    while node := value.producer:
        nodes.append(node)
        tensors = [operand for operand in node.operands if operand.scalar is None or operand.rank]
        if node.op not in ELEMENTWISE or len(tensors) != 1:
            break
        (value,) = tensors
    return nodes


@rule(lambda op, x, y: op(["Add", "Sub", "Mul", "Div"], x, y))
def drop_expand(op: Builder, node: Node, x: Value, y: Value) -> Value | None:
    for index, (operand, other) in enumerate([(x, y), (y, x)]):
        if (expand := operand.made_by("Expand")) and dims.fits(operand.shape, other.shape):
            return op.like(node, [other, expand.input(0)] if index else [expand.input(0), other]).output
    return None


@rule(lambda op, reduced, axes: op.Unsqueeze(reduced, axes))
def keep_reduced_axes(op: Builder, node: Node, reduced: Value, axes: Value, context: Context) -> Value | None:
    nodes = _trace_scalar_ops(reduced)
    if not nodes or (reduction := nodes.pop()).op not in REDUCTIONS or reduction.attrs["keepdims"]:
        return None
    rank, reduced_axes = reduction.input(0).rank, reduction.optional(1)
    if not (rank and reduced_axes and reduced_axes.ints and axes.ints):
        return None
    require(
        sorted(axis % rank for axis in reduced_axes.ints) == sorted(axis % rank for axis in axes.ints),
        f"Unsqueeze must restore the reduced axes {reduced_axes.ints}; got {axes.ints}",
    )
    for member in (reduction, *nodes):
        require(len(member.output.users) == 1 and not member.output.is_output, f"{member.op} has another consumer")
        context.require_ours(member, up_to=Priority.SPECIALIZED)
    previous, result = reduction.output, op.like(reduction, reduction.inputs, keepdims=1).output
    for member in reversed(nodes):
        result = op.like(member, [result if value is previous else value for value in member.inputs]).output
        previous = member.output
    return result


def _is_safe_to_invert(value: Value) -> bool:
    """Whether `value` is a square root, possibly with an epsilon. Its reciprocal overflows only if it is 0."""
    for node in _trace_scalar_ops(value):
        if node.op in ("Sqrt", "ReduceL2") or (node.op == "Pow" and node.input(1).scalar == 0.5):
            return True
        epsilons = [operand.scalar for operand in node.operands if operand.scalar is not None]
        if node.op not in ("Add", "Max", "Clip") or not all(item > MIN_EPSILON for item in epsilons):
            break
    return False


def _require_replaceable_division(node: Node, context: Context) -> None:
    context.require_free_rounding(node.output)
    context.require_ours(node, up_to=Priority.SPECIALIZED)


@rule(lambda op, x, norm: x / norm)
def multiply_by_reciprocal(op: Builder, node: Node, x: Value, norm: Value, context: Context) -> Value | None:
    if x.dtype != "float32" or norm.shape == x.shape or not dims.fits(norm.shape, x.shape):
        return None
    if not _is_safe_to_invert(norm) or _trace_scalar_ops(norm)[-1].op not in REDUCTIONS:
        return None
    _require_replaceable_division(node, context)
    return op.Mul(x, op.Reciprocal(norm))


@rule(lambda op, x: op.LpNormalization(x, p=2))
def lower_l2_normalization(op: Builder, node: Node, x: Value, context: Context) -> Value | None:
    if x.dtype != "float32":
        return None
    _require_replaceable_division(node, context)
    # A row whose norm is 0 becomes zeros. Every other norm exceeds MIN_EPSILON. Sign or Equal would end the chain.
    norm = op.ReduceL2(x, [node.attrs["axis"]])
    is_nonzero = op.Min(op.Mul(norm, np.float32(1 / MIN_EPSILON)), np.float32(1))
    return op.Mul(x, op.Div(is_nonzero, op.Max(norm, np.float32(MIN_EPSILON))))


RULES = [drop_expand, keep_reduced_axes, multiply_by_reciprocal, lower_l2_normalization]
