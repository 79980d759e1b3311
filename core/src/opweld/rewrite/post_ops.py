"""Post-ops: the element-wise operations that a fused operator applies to its result, in order.

They are the interface between plugins' fusions and kernels. A node lists them in its `post_ops` attribute; the second
operands of the binary ones are its last inputs, in the same order.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from opweld.errors import Decline, require
from opweld.ir import dims
from opweld.ir.builder import Builder
from opweld.ir.graph import Node, Value
from opweld.rewrite.context import Context
from opweld.rewrite.rounding import ROUNDING_SENSITIVE_REASON, RoundingAnalysis, is_power_of_two
from opweld.rewrite.rules import Rule

MAX_POST_OPS = 8


class PostOp(NamedTuple):
    kind: str
    alpha: float = 0.0
    beta: float = 0.0


BINARY = {"add": "Add", "mul": "Mul"}
_UNARY = {
    "relu": "Relu",
    "tanh": "Tanh",
    "sigmoid": "Sigmoid",
    "hard_swish": "HardSwish",
    "mish": "Mish",
    "abs": "Abs",
    "sqrt": "Sqrt",
    "softplus": "Softplus",
}
_KINDS = {op: kind for kind, op in (_UNARY | BINARY).items()}
_PARAMETERIZED: dict[str, Callable[[Builder, Value, float, float], Value]] = {
    "gelu_erf": lambda op, x, _alpha, _beta: op.Gelu(x),
    "gelu_tanh": lambda op, x, _alpha, _beta: op.Gelu(x, approximate="tanh"),
    "swish": lambda op, x, alpha, _beta: op.Mul(x, op.Sigmoid(op.Mul(x, alpha))),
    "leaky_relu": lambda op, x, alpha, _beta: op.LeakyRelu(x, alpha=alpha),
    "hard_sigmoid": lambda op, x, alpha, beta: op.HardSigmoid(x, alpha=alpha, beta=beta),
    "clip": lambda op, x, alpha, beta: op.Clip(x, alpha, beta),
    "linear": lambda op, x, alpha, beta: op.Add(op.Mul(x, alpha), beta) if beta else op.Mul(x, alpha),
}
OPERATORS = (*_KINDS, "Gelu", "Swish", "LeakyRelu", "HardSigmoid", "Clip", "Div", "Sub")


def operands(node: Node) -> list[Value]:
    """The second operands of a node's binary post-ops."""
    count = sum(item.kind in BINARY for item in node.attrs.get("post_ops", ()))
    return node.operands[len(node.operands) - count :]


def spell_out(op: Builder, x: Value, node: Node) -> Value:
    """Apply a node's post-ops to `x` with standard operators."""
    remaining_operands = iter(operands(node))
    for kind, alpha, beta in node.attrs.get("post_ops", ()):
        if kind in BINARY:
            x = op.node(BINARY[kind], [x, next(remaining_operands)]).output
        elif kind in _UNARY:
            x = op.node(_UNARY[kind], [x]).output
        else:
            x = _PARAMETERIZED[kind](op, x, float(alpha), float(beta))
    return x


def recognize(node: Node, x: Value, context: Context | None = None) -> tuple[PostOp, Value | None] | None:
    """The post-op that `node` applies to `x`, and its second operand if it has one.

    A division becomes a multiplication by the reciprocal, so it is not recognized if a consumer is sensitive to
    rounding. `context` supplies the cached analysis.
    """
    if node.op == "Div" and _is_sensitive_division(node, context):
        return None
    if node.op in ("Add", "Sub", "Mul", "Div"):
        return _recognize_arithmetic(node, x)
    post_op = _recognize_activation(node) if node.input(0) is x else None
    return post_op and (post_op, None)


def _is_sensitive_division(division: Node, context: Context | None) -> bool:
    divisor, is_sensitive = (
        division.input(1).scalar,
        context.is_rounding_sensitive if context else RoundingAnalysis(False).is_sensitive,
    )
    return divisor is not None and not is_power_of_two(divisor) and is_sensitive(division.output)


def _recognize_activation(node: Node) -> PostOp | None:
    match node.op:
        case "Gelu":
            return PostOp("gelu_tanh" if node.attrs["approximate"] == "tanh" else "gelu_erf")
        case "Swish":
            return PostOp("swish", node.attrs["alpha"])
        case "LeakyRelu":
            return PostOp("leaky_relu", node.attrs["alpha"])
        case "HardSigmoid":
            return PostOp("hard_sigmoid", node.attrs["alpha"], node.attrs["beta"])
        case "Clip":
            low = node.input(1).scalar if node.optional(1) else -math.inf
            high = node.input(2).scalar if node.optional(2) else math.inf
            return None if low is None or high is None else PostOp("clip", min(low, high), high)
    return PostOp(_KINDS[node.op]) if node.op in _KINDS else None


def _recognize_arithmetic(node: Node, x: Value) -> tuple[PostOp, Value | None] | None:
    is_x_first = node.input(0) is x
    other = node.input(is_x_first)
    scalar = other.scalar if dims.fits(other.shape, x.shape) else None
    if scalar is not None and math.isfinite(scalar):
        if node.op == "Mul":
            return PostOp("linear", scalar), None
        if node.op == "Div":
            return (PostOp("linear", 1 / scalar), None) if is_x_first and 1e-30 < abs(scalar) < 1e30 else None
        if node.op == "Sub":
            return (PostOp("linear", 1.0, -scalar) if is_x_first else PostOp("linear", -1.0, scalar)), None
        return PostOp("linear", 1.0, scalar), None
    return (PostOp(_KINDS[node.op]), other) if node.op in _KINDS and other is not x else None


def absorb(
    ops: Sequence[str],
    own_inputs: int | None = None,
    check: Callable[[Node], None] | None = None,
    fused_op: str | None = None,
) -> Rule:
    """A rule that appends an element-wise consumer to the post-ops of one of `ops`.

    The result is a `fused_op`, by default the same operator. `check(producer)` may decline. An operator that does
    not declare its inputs gives their number, without the post-ops' operands, as `own_inputs`.
    """

    def absorb_post_op(op: Builder, node: Node, x: Value, context: Context) -> Value | None:
        producer, recognized = x.producer, recognize(node, x, context)
        require(node.op != "Div" or not _is_sensitive_division(node, context), ROUNDING_SENSITIVE_REASON)
        if producer is None or recognized is None or len(producer.outputs) > 1:
            return None
        post_op, operand = recognized
        if check:
            check(producer)
        if operand is not None and not dims.fits(operand.shape, x.shape):
            raise Decline(f"the other operand may enlarge the result: {operand.shape} broadcasts against {x.shape}")
        post_ops = (*producer.attrs.get("post_ops", ()), post_op)
        require(len(post_ops) <= MAX_POST_OPS, f"there are {MAX_POST_OPS} post-ops already")
        result = fused_op or producer.op
        schema = op.schema(result)
        count = len(schema.inputs) if schema and own_inputs is None else own_inputs or 0
        inputs = [*producer.inputs, *[None] * (count - len(producer.inputs)), operand]
        return op.node(result, inputs, producer.attrs | {"post_ops": post_ops}, name=producer.name).output

    return Rule(
        lambda op, other: op.one_of(
            op(OPERATORS, op(ops, ...).named("x"), ...), op.Sub(other, op(ops, ...).named("x"))
        ),
        absorb_post_op,
    )
