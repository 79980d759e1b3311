"""Records what an importer reads of a node, so that the rest is refused instead of ignored."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from opweld.errors import require
from opweld.ir.graph import Node, Value

# For each input, the names of its supported element types. None allows every type.
type InputTypes = Sequence[Collection[str] | None]
type Importer = Callable[[Node], Value | Sequence[Value]]


class _TrackedAttributes(dict[str, Any]):
    """Only a lookup by name counts as a read. Iterating over the attributes or copying them does not."""

    def __init__(self, attrs: Mapping[str, Any]) -> None:
        super().__init__(attrs)
        self.read_names: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        self.read_names.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.read_names.add(name)
        return super().get(name, default)


class _TrackedNode(Node):
    """A view of a node, with the same input and output values."""

    attrs: _TrackedAttributes

    def __init__(self, node: Node) -> None:
        super().__init__(node.op, node.inputs, _TrackedAttributes(node.attrs), 0, node.name)
        self.outputs, self.schema = node.outputs, node.schema
        self.read_indices: set[int] = set()

    def optional(self, which: int | str) -> Value | None:
        self.read_indices.add(self.get_input_index(which))
        return super().optional(which)


def import_node(
    node: Node, importer: Importer, input_types: InputTypes, ignored_attributes: Collection[str]
) -> list[Value]:
    """See `Builder.import_node`."""
    _check_input_types(node, input_types)
    tracked = _TrackedNode(node)
    result = importer(tracked)
    results = [result] if isinstance(result, Value) else list(result)
    for name in node.attrs:
        is_read = name in tracked.attrs.read_names or name in ignored_attributes
        require(is_read, f"the attribute {name!r} is not supported")
    consumed = _find_consumed_inputs(node, results)
    for index, value in enumerate(node.inputs):
        is_read = value is None or index in tracked.read_indices or value in consumed
        require(is_read, f"input {index} ({value and value.name!r}) is not supported")
    for index, value in enumerate(node.outputs):
        require(
            index < len(results) or not node.is_output_used(index), f"output {index} ({value.name!r}) is not supported"
        )
    return results[: len(node.outputs)]


def _check_input_types(node: Node, input_types: InputTypes) -> None:
    for index, value in enumerate(node.inputs):
        if value is None:
            continue
        label = f"input {index} ({value.name!r})"
        require(index < len(input_types), f"{label} is not supported; expected at most {len(input_types)} inputs")
        if value.dtype is not None and (expected := input_types[index]) is not None:
            message = f"{label} has the element type {value.dtype}; expected {', '.join(expected)}"
            require(value.dtype.name in expected, message)


def _find_consumed_inputs(node: Node, results: Sequence[Value]) -> set[Value]:
    """The inputs of `node` that `results` are computed from."""
    inputs, pending, visited = set(node.operands), list(results), set[Value]()
    while pending:
        value = pending.pop()
        if value not in visited and value not in inputs and value.producer is not None:
            pending += value.producer.operands
        visited.add(value)
    return inputs & visited
