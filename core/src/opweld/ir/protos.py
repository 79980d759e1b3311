"""Turns nodes and graphs back into ONNX protos."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx

from opweld.ir import types
from opweld.ir.graph import Array, Graph, Node, Value
from opweld.ir.operators import schema_of, split_domain


class Writer:
    def write_node(self, node: Node, inputs: Sequence[str], outputs: Sequence[str]) -> onnx.NodeProto:
        """`inputs` names all of the node's inputs, captured ones included."""
        domain, op = split_domain(node.op)
        explicit = len(inputs) - max((body.captured for body in node.list_bodies()), default=0)
        own_inputs = list(inputs[:explicit]) + [""] * (2 - explicit if op == "Loop" else 0)
        proto = onnx.helper.make_node(op, own_inputs, outputs, node.name, domain=domain)
        schema = schema_of(node.op)
        for name, value in node.attrs.items():
            if isinstance(value, Graph):
                value = self.write_graph(value, inputs[explicit:], f"{outputs[0]}/{name}/")  # noqa: PLW2901
            declared = schema.attributes.get(name) if schema else None
            proto.attribute.append(_make_attribute(name, value, declared))
        return proto

    def write_graph(self, graph: Graph, captured: Sequence[str] = (), prefix: str = "") -> onnx.GraphProto:
        """`captured` gives the outer names of what a body reads from outside. Its own start with `prefix`."""
        own_inputs = graph.inputs[: len(graph.inputs) - graph.captured]
        output_names = [f"{prefix}output{index}" if prefix else name for index, name in enumerate(graph.output_names)]
        names = {value: prefix + value.name for value in own_inputs}
        names.update(zip(graph.inputs[len(own_inputs) :], captured, strict=True))
        used_names = {*names.values(), *output_names}
        for value, name in zip(graph.outputs, output_names, strict=True):
            if value.producer is not None:
                names.setdefault(value, name)

        def get_name(value: Value | None) -> str:
            if value is None:
                return ""
            if value not in names:
                names[value] = make_unique_name(prefix + (value.name or "value"), used_names)
            return names[value]

        proto = onnx.GraphProto(name=prefix or "main")
        for value in graph.constants():
            if value not in names:
                names[value] = self.write_constant(value.known_constant(), get_name(value), proto)
        for node in graph.nodes():
            proto.node.append(self.write_node(node, [*map(get_name, node.inputs)], [*map(get_name, node.outputs)]))
        proto.input.extend(onnx.helper.make_value_info(names[value], types.type_proto(value)) for value in own_inputs)
        for name, value in dict(zip(output_names, graph.outputs, strict=True)).items():
            if get_name(value) != name:
                proto.node.append(onnx.helper.make_node("Identity", [get_name(value)], [name]))
        for value, name in zip(graph.outputs, output_names, strict=True):
            proto.output.append(onnx.helper.make_value_info(name, types.type_proto(value)))
        return proto

    def write_constant(self, array: Array, name: str, graph: onnx.GraphProto) -> str:
        """Store a constant, and return the name under which nodes read it."""
        graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        return name


node_proto = Writer().write_node
graph_proto = Writer().write_graph


def make_unique_name(name: str, used_names: set[str]) -> str:
    """Append suffixes to `name` until it is not in `used_names`, and add the result to that set."""
    while name in used_names:
        name += f"_{len(used_names)}"
    used_names.add(name)
    return name


def _make_attribute(name: str, value: Any, declared: Any) -> onnx.AttributeProto:
    kind = declared.type.value if declared else None
    if isinstance(value, np.ndarray):
        value = onnx.numpy_helper.from_array(value)
    elif isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    elif kind == onnx.AttributeProto.FLOAT:
        value = float(value)
    elif isinstance(value, Sequence) and (kind or not value):
        return onnx.helper.make_attribute(name, value, attr_type=kind or onnx.AttributeProto.INTS)
    return onnx.helper.make_attribute(name, value)
