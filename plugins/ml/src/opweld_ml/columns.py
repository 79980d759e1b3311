"""Concat(f(x[:, i], x[:, j]), f(x[:, k], x[:, l]), ...)  ->  f(x[:, [i, k, ...]], x[:, [j, l, ...]])

Converters emit one node per column, as for polynomial features. Vectorizing them saves hundreds of steps.
"""

import itertools
from collections.abc import Hashable, Sequence

import numpy as np

from opweld import Builder, Node, Value, rule

OPERATORS = ("Abs", "Add", "Div", "Exp", "Log", "Mul", "Neg", "Sqrt", "Sub")  # none has an attribute
MAX_DEPTH = 4  # a shared subexpression is recomputed for each column that consumes it


def _get_expression(value: Value, depth: int = MAX_DEPTH) -> Hashable:
    """Returns a key that is equal for columns with the same expression over the same matrices, else None."""
    node = value.producer
    if node is None or value.rank != 2 or value.known_shape()[1] != 1:
        return None
    if node.op == "Gather" and node.attrs["axis"] in (1, -1):
        return node.input(0) if node.input(0).rank == 2 and node.input(1).constant is not None else None
    if node.op not in OPERATORS or not depth or any(operand.shape != value.shape for operand in node.operands):
        return None
    parts = [_get_expression(operand, depth - 1) for operand in node.operands]
    return None if None in parts else (node.op, *parts)


def _vectorize_columns(op: Builder, columns: Sequence[Value]) -> Value:
    first, *_ = nodes = [column.producer for column in columns if column.producer]
    if first.op == "Gather":
        indices = np.concatenate([node.input(1).known_constant() for node in nodes], dtype=np.int64)
        return op.Gather(first.input(0), indices, axis=1)
    operands = zip(*(node.operands for node in nodes), strict=True)
    return op.node(first.op, [_vectorize_columns(op, values) for values in operands]).output


@rule(lambda op: op.Concat(...))
def _join_columns(op: Builder, node: Node) -> Value | None:
    parts: list[Value] = []
    for expression, group in itertools.groupby(node.operands if node.attrs["axis"] in (1, -1) else (), _get_expression):
        columns = list(group)
        parts += [_vectorize_columns(op, columns)] if expression and len(columns) > 1 else columns
    if len(parts) in (0, len(node.operands)):
        return None
    return op.Concat(*parts, axis=1) if len(parts) > 1 else parts[0]


RULES = [_join_columns]
