"""Graph invariants, checked after every pass. Each check raises ValueError for a violation."""

import functools
from collections.abc import Sequence

from opweld.ir.graph import Graph, Node, Value
from opweld.ir.operators import schema_of


def check_graph(graph: Graph) -> None:
    defined = set(graph.inputs)
    for node in graph.nodes():
        for value in node.inputs:
            if value is None:
                continue
            if value not in defined and value.constant is None:
                raise ValueError(f"{node} reads {value}, which no earlier node produces")
            if node not in value.users:
                raise ValueError(f"the inputs of {node} were changed in place, not through `context.replace`")
        defined.update(node.outputs)
    if len(graph.outputs) != len(graph.output_names):
        raise ValueError(f"the graph has {len(graph.outputs)} outputs; expected {len(graph.output_names)}")
    for name, value in zip(graph.output_names, graph.outputs, strict=True):
        if value not in defined and value.constant is None:
            raise ValueError(f"graph output {name!r} has no producer")


def check_standard_node(node: Node) -> None:
    inputs, required = _get_requirements(node.op)
    if len(node.inputs) not in inputs and not node.list_bodies():
        raise ValueError(
            f"it made a {node.op} with {len(node.inputs)} inputs; expected {inputs.start} to {inputs.stop - 1}"
        )
    for name in required:
        if name not in node.attrs:
            raise ValueError(f"it made a {node.op} without the attribute {name!r}")


def check_replacement(old: Value, new: Value, at: Node) -> None:
    differs = old.dtype is not None and new.dtype is not None and old.dtype != new.dtype
    if old.shape is not None and new.shape is not None:
        sizes = zip(old.shape, new.shape, strict=False)
        differs |= old.rank != new.rank or any(isinstance(a, int) and isinstance(b, int) and a != b for a, b in sizes)
    if differs:
        raise ValueError(f"at {at} it replaces {old} with {new}; expected the same element type and shape")


@functools.lru_cache(maxsize=1024)
def _get_requirements(op: str) -> tuple[range, Sequence[str]]:
    schema = schema_of(op)
    assert schema
    required = [name for name, attr in schema.attributes.items() if attr.required]
    return range(schema.min_input, schema.max_input + 1), required
