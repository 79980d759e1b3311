"""Turns a table of formulas into a rule."""

from collections.abc import Callable, Collection, Mapping, Sequence

from opweld import Builder, Node, Rule, Value, rule

Formula = Callable[[Builder, Node, Value], Value | Sequence[Value] | None]  # takes the node's first input too


def make_rule(formulas: Mapping[str, Formula], dtypes: Collection[str]) -> Rule:
    """A rule for the nodes of these operators whose first input has one of the element types."""

    @rule(lambda op, x: op(list(formulas), x, ...))
    def formula(op: Builder, node: Node, x: Value) -> list[Value] | None:
        results = formulas[node.op](op, node, x) if str(x.dtype) in dtypes else None
        if results is None:
            return None
        return [results] if isinstance(results, Value) else list(results)[: len(node.outputs)]

    return formula


def subtract_mean(op: Builder, x: Value, axes: list[int]) -> tuple[Value, Value]:
    """Returns x - mean, and the mean. The second subtraction corrects the rounding error of the first mean."""
    mean = op.ReduceMean(x, axes)
    deviation = op.Sub(x, mean)
    return op.Sub(deviation, op.ReduceMean(deviation, axes)), mean


def compute_mean_square(op: Builder, x: Value, axes: list[int]) -> Value:
    return op.ReduceMean(op.Mul(x, x), axes)
