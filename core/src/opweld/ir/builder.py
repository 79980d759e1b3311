"""Builds nodes: `op.Add(op.MatMul(x, w), 1.0)`."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from opweld.errors import Decline, suggest_name
from opweld.ir import importing
from opweld.ir.assumptions import Assumptions
from opweld.ir.graph import Node, Value
from opweld.ir.operators import Operator, get_default_attrs, get_standard_schema, schema_of
from opweld.ir.schema import Schema
from opweld.ir.shapes import infer_standard

# By operator, the attributes that other plugins' kernels add to it; None where such a kernel does not say which.
Extensions = Mapping[str, Collection[str] | None]


class Builder:
    """Builds nodes and infers their types and shapes. They join a graph only when they replace a value.

    A keyword is an attribute, or an input by its name. An array becomes a constant; so does an int or a list of
    ints (int64), and a float (in the element type of the node's first input that is a value).
    """

    def __init__(self, operators: Mapping[str, Operator], extensions: Extensions | None = None) -> None:
        self.operators = operators
        self._extensions = extensions or {}
        self.assumptions = Assumptions()

    def __getattr__(self, op: str) -> Callable[..., Value]:
        if not op[0].isupper():
            raise AttributeError(op)
        return lambda *inputs, **named: self.node(op, *self._split_arguments(op, inputs, named)).output

    def node(
        self, op: str, inputs: Sequence[Any], attrs: Mapping[str, Any] | None = None, outputs: int = 1, name: str = ""
    ) -> Node:
        """The general form, for several outputs or a name with a domain. Attributes that are None are left out."""
        explicit_attrs = {key: value for key, value in attrs.items() if value is not None} if attrs else {}
        node = Node(
            op,
            [item if type(item) is Value else _convert_to_value(item, inputs) for item in inputs],
            get_default_attrs(op) | explicit_attrs,
            outputs,
            name,
        )
        self.declare(node)
        self.infer(node)
        return node

    def like(self, node: Node, inputs: Sequence[Any] | None = None, **named: Any) -> Node:
        """A copy of a node with other inputs or attributes."""
        inputs, attrs = self._split_arguments(node.op, node.inputs if inputs is None else inputs, named)
        return self.node(node.op, inputs, node.attrs | attrs, len(node.outputs), node.name)

    def is_fused(self, op: str) -> bool:
        """Whether a plugin defines `op`. An operator of another domain that has no definition is saved unchanged."""
        operator = self.operators.get(op)
        return operator is not None and (operator.definition is not None or "." not in op)

    def schema(self, op: str) -> Schema | None:
        operator = self.operators.get(op)
        return operator.schema if operator else get_standard_schema(op)

    def declare(self, node: Node) -> None:
        """Set `node.schema`, and validate a fused node against it."""
        node.schema = self.schema(node.op)
        if node.schema and node.op in self.operators:
            self.check_attributes(node.op, node.attrs)
            node.schema.check_complete(node.inputs, node.attrs)

    def check_attributes(self, op: str, names: Collection[str]) -> None:
        """Raises TypeError for a name that neither the operator nor any kernel for it knows."""
        if (schema := self.schema(op)) and not schema.attributes.issuperset(names):
            extra_names = self._extensions.get(op, ()) if op in self.operators else ()
            if extra_names is None:  # any name may be that kernel's, except a misspelling of a declared one
                extra_names = [name for name in names if not suggest_name(name, schema.attributes)]
            schema.check_attributes(names, extra_names)

    def _split_arguments(
        self, op: str, inputs: Sequence[Any], named: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        """Split the keyword arguments in `named` into inputs and attributes."""
        schema = self.schema(op)
        if schema is None or not named:
            return inputs, named
        by_name = {name: named.pop(name) for name in list(named) if schema.is_input(name)}
        self.check_attributes(op, [name for name, value in named.items() if value is not None])
        return schema.bind_inputs(inputs, by_name) if by_name else inputs, named

    def infer(self, node: Node) -> None:
        operator = self.operators.get(node.op)
        if operator is None:
            if schema_of(node.op):
                infer_standard(node)
            if node.op == "Reshape":
                self.assumptions.record_reshape(node)
        elif operator.infer:
            operator.infer(node)
        elif operator.definition:
            for output, result in zip(node.outputs, self.expand(node), strict=False):
                output.dtype, output.shape = result.dtype, result.shape

    def expand(self, node: Node) -> list[Value]:
        """A fused node's outputs, computed by its definition."""
        operator = self.operators.get(node.op)
        if operator is None or operator.definition is None:
            raise Decline(f"{node.op} has no definition in other operators")
        results = operator.definition(self, node)
        return [results] if isinstance(results, Value) else list(results)

    def import_node(
        self,
        node: Node,
        importer: importing.Importer,
        input_types: importing.InputTypes,
        ignored_attributes: Collection[str] = (),
    ) -> list[Value]:
        """The outputs of a node from a file, as `importer(node)` builds them.

        Declines, naming the cause, if the node has an attribute that `importer` did not look up by name, an input
        that it neither fetched nor passed on, a consumed output that it did not return, or an element type outside
        `input_types`. `ignored_attributes` are those that cannot change the result.
        """
        return importing.import_node(node, importer, input_types, ignored_attributes)


def _convert_to_value(item: Any, siblings: Sequence[Any]) -> Value | None:
    if item is None or isinstance(item, Value):
        return item
    if isinstance(item, np.ndarray | np.generic):
        return Value.of(np.asarray(item))
    if isinstance(item, float):
        typed = (other.dtype for other in siblings if isinstance(other, Value) and other.dtype != np.bool_)
        return Value.of(np.asarray(item, next(typed, None) or np.float32))
    return Value.of(np.asarray(item, np.int64))
