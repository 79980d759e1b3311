"""A graph as text, with fused operators and what is known of each value, for reading between passes."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from opweld.ir.graph import Graph, Value
from opweld.ir.operators import get_default_attrs

MAX_PRINTED_ELEMENTS = 8


def format_graph(graph: Graph) -> str:
    return "\n".join(map(escape_control_characters, _format_lines(graph)))


def _format_lines(graph: Graph) -> Iterator[str]:
    names: dict[Value, str] = {}
    used_names: set[str] = set()

    def get_name(value: Value | None) -> str:
        if value is None:
            return "_"
        if value.constant is not None:
            return _format_attribute(value.constant)
        if value not in names:
            candidates = itertools.chain(
                [value.name or "v"], (f"{value.name or 'v'}.{n}" for n in itertools.count(len(used_names)))
            )
            names[value] = next(name for name in candidates if name not in used_names)
            used_names.add(names[value])
        return names[value]

    def format_declaration(value: Value) -> str:
        shape = "" if value.shape is None else list(value.shape)
        return f"{get_name(value)}: {'?' if value.dtype is None else value.dtype}{shape}"

    yield f"graph({', '.join(map(format_declaration, graph.inputs))}):"
    for node in graph.nodes():
        defaults = get_default_attrs(node.op)
        attrs = {key: _format_attribute(attr) for key, attr in node.attrs.items() if not isinstance(attr, Graph)}
        changed = [f"{key}={text}" for key, text in attrs.items() if repr(defaults.get(key)) != text]
        arguments = ", ".join([*map(get_name, node.inputs), *changed])
        yield f"  {', '.join(map(format_declaration, node.outputs))} = {node.op}({arguments})"
        for key, attr in node.attrs.items():
            if isinstance(attr, Graph):
                yield f"    {key}:"
                yield from (f"      {line}" for line in _format_lines(attr))
    yield f"  return {', '.join(map(get_name, graph.outputs))}"


def _format_attribute(attr: Any) -> str:
    if not isinstance(attr, np.ndarray):
        return repr(attr)
    return str(attr.tolist()) if attr.size <= MAX_PRINTED_ELEMENTS else f"constant {attr.dtype}{list(attr.shape)}"


def escape_control_characters(text: str) -> str:
    """Escape control characters, since names from a model may contain terminal escape sequences."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
