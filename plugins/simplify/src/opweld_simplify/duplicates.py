"""f(x), f(x)  ->  one f(x)"""

from collections.abc import Hashable, Sized
from typing import Any

import numpy as np

from opweld import Context, Node, schema_of
from opweld_simplify.folding import RANDOM

MAX_CONSTANT_ELEMENTS = 64
MAX_ATTRIBUTE_LENGTH = 4096  # repr of a tree ensemble's lists would take seconds


def merge_duplicates(context: Context) -> None:
    nodes_by_key: dict[Hashable, Node] = {}
    for node in context.graph.nodes():
        if node.op in RANDOM or node.list_bodies() or not (schema_of(node.op) or node.op in context.op.operators):
            continue
        inputs = [
            value if value is None or value.constant is None else _make_key(value.constant) for value in node.inputs
        ]
        attrs = [(name, _make_key(attr)) for name, attr in sorted(node.attrs.items())]
        original = nodes_by_key.setdefault((node.op, len(node.outputs), *inputs, *attrs), node)
        if original is not node:
            context.replace(node, original.outputs)


def _make_key(item: Any) -> Hashable:
    if isinstance(item, np.ndarray):
        return (item.dtype, item.shape, item.tobytes()) if item.size <= MAX_CONSTANT_ELEMENTS else id(item)
    if isinstance(item, Sized) and len(item) > MAX_ATTRIBUTE_LENGTH:
        return id(item)
    is_float_list = isinstance(item, list) and {*map(type, item)} == {float}  # whose repr is slow
    return np.array(item).tobytes() if is_float_list else repr(item)
