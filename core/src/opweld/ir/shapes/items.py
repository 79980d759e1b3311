"""Follows the elements of short integer tensors, which is how exports compute shapes at run time."""

import operator
from collections.abc import Callable, Sequence

import numpy as np

from opweld.ir import dims
from opweld.ir.dims import Dim
from opweld.ir.graph import MAX_TRACKED_ITEMS, Node
from opweld.ir.shapes.rules import to_python_slice

TRACKED_TYPES = (np.dtype(np.int64), np.dtype(np.int32), np.dtype(bool))


def _fold_div(a: Dim, b: Dim) -> Dim | None:
    if isinstance(b, int) and b > 0 and dims.is_nonnegative(a):
        return dims.floor_divide(a, b)
    return dims.divide_exactly(a, b)


def _fold_equal(a: Dim, b: Dim) -> Dim | None:
    if a == b:
        return 1
    return 0 if dims.is_nonnegative(a - b - 1) or dims.is_nonnegative(b - a - 1) else None


def _fold_max(a: Dim, b: Dim) -> Dim | None:
    return a if dims.is_nonnegative(a - b) else b if dims.is_nonnegative(b - a) else None


_PER_ELEMENT: dict[str, tuple[int, Callable[..., Dim | None]]] = {
    "Add": (2, operator.add),
    "Sub": (2, operator.sub),
    "Mul": (2, operator.mul),
    "Div": (2, _fold_div),
    "Equal": (2, _fold_equal),
    "Max": (2, _fold_max),
    "Where": (3, lambda condition, a, b: a if condition else b),
}


def propagate_items(node: Node) -> None:
    output = node.output
    if output.shape is None or len(output.shape) > 1 or output.dtype not in TRACKED_TYPES:
        return
    count = output.shape[0] if output.shape else 1
    if not isinstance(count, int) or not 0 <= count <= MAX_TRACKED_ITEMS:
        return
    items = [item for item in _compute_items(node, count) or () if item is not None and _is_representable(item, node)]
    if len(items) == count:
        output.items = tuple(items)


def _is_representable(item: Dim, node: Node) -> bool:
    if node.output.dtype == np.bool_:
        return item in (0, 1)
    limit = 2**31 if node.output.dtype == np.int32 else 2**63
    return all(-limit <= coefficient < limit for _, coefficient in dims.get_terms(item))


def _compute_items(node: Node, count: int) -> Sequence[Dim | None] | None:
    if node.op == "Shape":
        return node.input(0).known_shape()[node.attrs["start"] : node.attrs.get("end")]
    operands = [value.items for value in node.operands if value.items is not None]
    if len(operands) != len(node.operands):
        return None
    if node.op in _PER_ELEMENT:
        arity, function = _PER_ELEMENT[node.op]
        if len(operands) == arity:
            return [function(*(items[index % len(items)] for items in operands)) for index in range(count)]
    elif node.op in ("Reshape", "Squeeze", "Unsqueeze", "Cast"):
        return operands[0]
    elif node.op == "Concat":
        return [item for items in operands for item in items]
    elif node.op == "ConstantOfShape":
        return [int(node.attrs["value"].item())] * count
    elif node.op == "Gather" and (indices := node.input(1).ints) is not None:
        return [operands[0][index] for index in indices]
    elif node.op == "Slice" and (starts := node.input(1).ints) and (ends := node.input(2).ints):
        steps = node.input(4).ints if node.optional(4) else [1]
        return operands[0][to_python_slice(len(operands[0]), starts[0], ends[0], steps[0])] if steps else None
    return None
