"""The graph: values, nodes, and the one mutation, `replace`."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from opweld.errors import Decline, ModelError
from opweld.ir.dims import Shape
from opweld.ir.schema import Schema

type Array = npt.NDArray[Any]
type DType = np.dtype[Any]

MAX_TRACKED_ITEMS = 16
MAX_EAGER_INPUTS = 32  # with more, a node defers building `inputs` anew until it is read


class Value:
    """A tensor in the graph, with what is known about it. What is not known is None."""

    __slots__ = ("constant", "declared", "dtype", "items", "name", "output_count", "producer", "shape", "users")

    def __init__(self, name: str = "", dtype: DType | None = None, shape: Shape | None = None) -> None:
        self.name = name
        self.dtype = dtype
        self.shape = shape
        self.constant: Array | None = None
        self.items: Shape | None = None  # the elements of a short integer vector or scalar, such as a shape
        self.declared: Any = None  # the TypeProto of a sequence, map or optional
        self.producer: Node | None = None
        self.users: dict[Node, None] = {}
        self.output_count = 0

    @classmethod
    def of(cls, array: Array, name: str = "") -> Value:
        """A constant."""
        value = cls(name, array.dtype, array.shape)
        value.constant = array
        if array.ndim <= 1 and array.size <= MAX_TRACKED_ITEMS and array.dtype.kind in "ib":
            value.items = tuple(map(int, array.flat))
        return value

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def is_output(self) -> bool:
        return self.output_count > 0

    @property
    def scalar(self) -> float | None:
        """The number in a one-element constant. Its rank may still matter: see `dims.fits`."""
        return self.constant.item() if self.constant is not None and self.constant.size == 1 else None

    @property
    def ints(self) -> list[int] | None:
        """The elements of an integer tensor, where all are known."""
        if self.items is not None and all(isinstance(item, int) for item in self.items):
            return list(self.items)  # type: ignore[arg-type]
        return None if self.constant is None else self.constant.ravel().tolist()

    def known_shape(self) -> Shape:
        """The shape. Declines where the rank is not known."""
        if self.shape is None:
            raise Decline(f"the rank of an operand is not known: {self.name!r} has no inferred shape")
        return self.shape

    def known_constant(self, role: str = "an operand") -> Array:
        """The contents. Declines where they are not constant."""
        if self.constant is None:
            raise Decline(f"{role} is not constant")
        return self.constant

    def made_by(self, *ops: str) -> Node | None:
        """The producer, if it is one of these operators."""
        return self.producer if self.producer is not None and self.producer.op in ops else None

    def __repr__(self) -> str:
        return f"<{self.name or 'value'}: {self.dtype}{'' if self.shape is None else list(self.shape)}>"


class _ValueTable[T: Value | None]:
    """A list of values, with the indices of each."""

    def __init__(self, values: list[T]) -> None:
        self.values = values
        self.is_published = True  # whether the owner's tuple of them exists
        self._indices: dict[T, list[int]] = {}
        for index, value in enumerate(values):
            self._indices.setdefault(value, []).append(index)

    def replace_values(self, changes: Mapping[Any, T]) -> None:
        for new, indices in [(new, self._indices.pop(old)) for old, new in changes.items() if old in self._indices]:
            self._indices.setdefault(new, []).extend(indices)
            for index in indices:
                self.values[index] = new


class Node:
    """An operator applied to values. ONNX operators have the meaning of the newest opset.

    `op` is "MatMul" for ONNX's operators, "FC" for a plugin's, and "com.microsoft.Gelu" for other domains.
    An omitted optional input is None. Nodes do not change: a rewrite builds new ones.
    """

    __slots__ = ("_input_table", "attached", "attrs", "inputs", "name", "op", "outputs", "schema")

    def __init__(
        self, op: str, inputs: Sequence[Value | None], attrs: dict[str, Any], outputs: int = 1, name: str = ""
    ) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        while self.inputs and self.inputs[-1] is None:
            self.inputs = self.inputs[:-1]
        self.attrs = attrs
        self.name = name
        self.schema: Schema | None = None  # set by the builder
        self.attached = False  # whether a graph's outputs depend on it
        self._input_table: _ValueTable[Value | None] | None = None
        self.outputs = (Value(),) if outputs == 1 else tuple([Value() for _ in range(outputs)])
        for value in self.outputs:
            value.producer = self

    if not TYPE_CHECKING:  # which would accept any attribute name

        def __getattr__(self, name: str) -> tuple[Value | None, ...]:
            if name != "inputs":
                raise AttributeError(f"'Node' object has no attribute {name!r}", name=name, obj=self)
            self.inputs = tuple(self._input_table.values)
            self._input_table.is_published = True
            return self.inputs

    def _replace_inputs(self, changes: Mapping[Value, Value]) -> None:
        """Takes time in proportion to `changes`, since each input of a wide node may be replaced in turn."""
        if self._input_table is None:
            if len(self.inputs) <= MAX_EAGER_INPUTS:
                self.inputs = tuple([value and changes.get(value, value) for value in self.inputs])
                return
            self._input_table = _ValueTable(list(self.inputs))
        self._input_table.replace_values(changes)
        if self._input_table.is_published:
            self._input_table.is_published = False
            del self.inputs

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [value for value in self.inputs if value is not None]

    def get_input_index(self, which: int | str) -> int:
        """The index of the input `which`, given as an index or a name."""
        if not isinstance(which, str):
            return which
        if self.schema is None:
            raise TypeError(f"{self.op} does not name its inputs")
        return self.schema.get_input_index(which)

    def input(self, which: int | str) -> Value:
        value = self.optional(which)
        if value is None:
            raise ModelError(f"{self} lacks its input {repr(which) if isinstance(which, str) else f'number {which}'}")
        return value

    def optional(self, which: int | str) -> Value | None:
        index = self.get_input_index(which) if isinstance(which, str) else which
        return self.inputs[index] if index < len(self.inputs) else None

    def inputs_from(self, which: int | str) -> tuple[Value | None, ...]:
        """The input `which` and all later ones, as for a variadic input."""
        return self.inputs[self.get_input_index(which) :]

    def is_output_used(self, index: int) -> bool:
        return index < len(self.outputs) and bool(self.outputs[index].users or self.outputs[index].output_count)

    def list_bodies(self) -> list[Graph]:
        return [attr for attr in self.attrs.values() if isinstance(attr, Graph)]

    def __repr__(self) -> str:
        return f"{self.op} node {self.name!r}"


class Graph:
    """Everything that the outputs depend on. A node without consumers is removed automatically.

    The body of an If, Loop or Scan is closed: the outer values that it reads are its last `captured`
    inputs, and the last inputs of the node that holds it.
    """

    def __init__(
        self, inputs: Sequence[Value], outputs: Sequence[Value], output_names: Sequence[str], captured: int = 0
    ) -> None:
        self.inputs = list(inputs)
        self.outputs = list(outputs)
        self.output_names = list(output_names)
        self.captured = captured
        self.seen_ops: set[str] = set()  # the operators of all nodes that the graph has ever had
        self._order: list[Node] | None = None
        self._output_table = _ValueTable(self.outputs)
        for value in self.outputs:
            value.output_count += 1
        self._attach_nodes(self.nodes())

    def nodes(self) -> list[Node]:
        """The nodes in topological order. Later rewrites do not modify the returned list."""
        if self._order is None:
            self._order = sort_nodes(self.outputs)
        return self._order

    def replace(self, replacements: Mapping[Value, Value]) -> None:
        """Redirect the current consumers of each old value to its replacement, which may depend on the old value."""
        self._order = None
        changes = {old: new for old, new in replacements.items() if old is not new}
        new_nodes = sort_nodes(list(changes.values()), only_new=True)
        changes_by_consumer: dict[Node, dict[Value, Value]] = {}
        output_counts = [(new, old.output_count) for old, new in changes.items()]
        for old, new in changes.items():
            for consumer in old.users:
                changes_by_consumer.setdefault(consumer, {})[old] = new
            old.users.clear()
            old.output_count = 0
        for consumer, input_changes in changes_by_consumer.items():
            consumer._replace_inputs(input_changes)
            for new in input_changes.values():
                new.users[consumer] = None
        self._attach_nodes(new_nodes)
        self._output_table.replace_values(changes)
        for new, count in output_counts:
            new.output_count += count
        _detach_dead_nodes([*changes, *changes.values()])

    def _attach_nodes(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            node.attached = True
            self.seen_ops.add(node.op)
            for operand in node.inputs:
                if operand is not None:
                    operand.users[node] = None

    def constants(self) -> Iterator[Value]:
        values = [value for node in self.nodes() for value in node.operands] + self.outputs
        return (value for value in dict.fromkeys(values) if value.constant is not None)


def sort_nodes(outputs: Sequence[Value], *, only_new: bool = False) -> list[Node]:
    """The nodes that `outputs` depend on, in topological order; with `only_new`, those that are in no graph yet."""
    order: list[Node] = []
    finished: dict[Node, bool] = {}
    stack: list[tuple[Node | None, Iterator[Value | None]]] = [(None, iter(outputs))]
    while stack:
        for value in stack[-1][1]:
            node = value.producer if value is not None else None
            if node is None or (only_new and node.attached):
                continue
            state = finished.get(node)
            if state is None:
                finished[node] = False
                stack.append((node, iter(node.inputs)))
                break
            if not state:
                raise ModelError(f"the graph has a cycle through {node}")
        else:
            node = stack.pop()[0]
            if node is not None:
                finished[node] = True
                order.append(node)
    return order


def _detach_dead_nodes(pending: list[Value]) -> None:
    while pending:
        value = pending.pop()
        node = value.producer
        if (
            node is None
            or value.users
            or not node.attached
            or value.output_count
            or (len(node.outputs) > 1 and any(out.users or out.output_count for out in node.outputs))
        ):
            continue
        node.attached = False
        for operand in node.operands:
            operand.users.pop(node, None)
            pending.append(operand)
