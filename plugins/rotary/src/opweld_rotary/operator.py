"""Rotate(x, cos, sin): each pair (a, b) at the start of the last axis  ->  (a * cos - b * sin, b * cos + a * sin)"""

import numpy as np

from opweld import Builder, Node, Operator, Recipe, Rows, Value, kernel, like_first_input, require
from opweld_native import attention

ATTRIBUTES = ("pairs", "interleaved", "per_pair")


def _decompose_rotate(op: Builder, node: Node) -> Value:
    x, cos, sin = node.operands
    pairs, indices = node.attrs["pairs"], np.arange(2 * node.attrs["pairs"])
    pair, is_second = (indices // 2, indices % 2) if node.attrs["interleaved"] else (indices % pairs, indices // pairs)
    partners = indices ^ 1 if node.attrs["interleaved"] else (indices + pairs) % (2 * pairs)
    if node.attrs["per_pair"]:
        cos, sin = (op.Gather(table, pair, axis=-1) for table in (cos, sin))
    head, tail = (op.Slice(x, [first], [last], [-1]) for first, last in ((0, 2 * pairs), (2 * pairs, 2**62)))
    swapped = op.Mul(op.Gather(head, partners, axis=-1), np.asarray(2 * is_second - 1, x.dtype))
    return op.Concat(op.Add(op.Mul(head, cos), op.Mul(swapped, sin)), tail, axis=-1)


ROTATE = Operator(
    "Rotate",
    _decompose_rotate,
    like_first_input,
    lambda node: Rows(len(node.output.known_shape()) - 1),
    inputs=["x", "cos", "sin"],
    attributes=ATTRIBUTES,
)


@kernel("Rotate", dtypes=["float32"], attributes=ATTRIBUTES)
def rotate(node: Node) -> Recipe:
    require(len(node.input("x").known_shape()) <= 4, f"x must have rank <= 4; got {node.input('x').rank}")
    return attention.rotate(*node.operands, **node.attrs)
