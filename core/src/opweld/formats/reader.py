"""Builds the graph from a parsed model."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from opweld.errors import ModelError, UnsupportedError
from opweld.formats import functions, opsets, validation
from opweld.formats.saved.restoring import StoredFunctions
from opweld.formats.source import Source
from opweld.formats.tensors import read_initializers, read_sparse, read_tensor
from opweld.ir import dims, types
from opweld.ir.builder import Builder
from opweld.ir.graph import Graph, Value
from opweld.ir.operators import OPSET, decode_attribute, schema_of

MAX_NESTING = 24
Scope = dict[str, Value]

_TENSOR, _SPARSE_TENSOR, _GRAPH = map(onnx.AttributeProto.AttributeType.Value, ("TENSOR", "SPARSE_TENSOR", "GRAPH"))
_CONSTANT_TYPES = {"float": np.float32, "int": np.int64, "string": object}


def read_graph(
    source: Source, op: Builder, *, overridden: Collection[str] = (), trust_names: bool = True, trust_sizes: bool = True
) -> Graph:
    """The model's graph, at the newest opset, with its functions inlined.

    Initializers are constants, except the `overridden` ones. With `trust_names`, input dimensions
    that have one name are taken to be equal. With `trust_sizes`, shapes may assume that no input is empty.
    """

    def create_input_dim(name: str) -> dims.Dim:
        size = parse_dim_name(name if trust_names else "")
        return dims.mark_positive(size) if trust_sizes else dims.derive_symbol("perhaps empty", size)

    proto = source.proto
    if not proto.opset_import:
        raise ModelError("the model names no opset, so it may be truncated")
    reader = _Reader(source, op)
    scope = reader.read_constants(proto.graph, is_main_graph=True)
    inputs = []
    for declared in proto.graph.input:
        if declared.name not in scope or declared.name in overridden:
            value = scope[declared.name] = Value(declared.name)
            types.read_type(declared.type, value, create_input_dim)
            inputs.append(value)
    return reader.read_body(proto.graph, scope, inputs, 0)


def read_nodes(nodes: Iterable[onnx.NodeProto], scope: Scope, op: Builder) -> None:
    """Builds `nodes`, which have the newest opset. `scope` holds their inputs by name, and receives their outputs."""
    model = onnx.helper.make_model(onnx.GraphProto(), opset_imports=[onnx.helper.make_opsetid("", OPSET)])
    _Reader(Source(model), op).read_nodes(nodes, scope)


def parse_dim_name(name: str) -> dims.Expr:
    """Exporters write `?`, `-1`, `None` or nothing for a dimension that they do not know."""
    return dims.make_symbol(name) if name[:1].isidentifier() and name != "None" else dims.make_unknown()


def _get_opset(proto: onnx.ModelProto | onnx.FunctionProto, default_opset: int) -> int:
    opset = max(
        (entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), default=default_opset
    )
    if opset > OPSET:
        raise UnsupportedError(f"the model uses opset {opset}; the installed onnx package knows up to {OPSET}")
    return opset


class _Reader:
    def __init__(self, source: Source, op: Builder) -> None:
        self.source, self.op, self.stored = source, op, StoredFunctions(source.proto)
        self.opset = _get_opset(source.proto, OPSET)
        self.functions = functions.index_functions(source.proto)
        if self.functions:  # the check is slow on large graphs
            functions.check_growth(source.proto)
        self.depth = 0

    def read_constants(self, proto: onnx.GraphProto, *, is_main_graph: bool) -> Scope:
        arrays = read_initializers(proto, self.source, is_main_graph=is_main_graph)
        return {name: Value.of(array, name) for name, array in arrays.items()}

    def read_body(self, proto: onnx.GraphProto, scope: Scope, inputs: list[Value], captured: int) -> Graph:
        validation.check_names(proto.node, proto.input, proto.initializer)
        self.read_nodes(proto.node, scope)
        for declared in proto.output:
            if declared.name not in scope:
                raise ModelError(f"graph output {declared.name!r} has no producer")
            value = scope[declared.name]
            if value.dtype is None and value.declared is None:
                types.read_type(declared.type, value, parse_dim_name)
                value.shape = None
        names = [declared.name for declared in proto.output]
        return Graph(inputs, [scope[name] for name in names], names, captured)

    def read_nodes(self, nodes: Iterable[onnx.NodeProto], scope: Scope) -> None:
        for node in _sort_topologically(nodes, scope):
            output_names = node.output[:]
            for name, value in zip(output_names, self._read_node(node, output_names, scope), strict=False):
                if name:
                    value.name = value.name or name
                    scope[name] = value

    def _read_call(self, call: onnx.NodeProto, function: onnx.FunctionProto, scope: Scope) -> Sequence[Value]:
        """A fused node of an optimized file, or else what the function computes, in the function's own opset."""
        inputs = [scope[item] if item else None for item in call.input]
        if self.stored and (fused := self.stored.restore_node(self.op, call, inputs)):
            return fused.outputs
        inner = {name: scope[name] for name in _list_input_names(call)}
        prefix = f"{_get_node_name(call)}/"
        while any(name.startswith(prefix) for name in inner):
            prefix += "/"
        nodes, results = functions.instantiate_body(call, function, prefix)
        validation.check_names(nodes)
        for node in nodes:
            node.name = call.name if self.stored else node.name and prefix + node.name
        outer_opset, self.opset = self.opset, _get_opset(function, self.opset)
        self.read_nodes(nodes, inner)
        self.opset = outer_opset
        if not inner.keys() >= set(results):
            raise ModelError(
                f"function {function.name!r} does not compute its outputs {sorted(set(results) - inner.keys())}"
            )
        return [inner[name] for name in results]

    def _read_node(self, proto: onnx.NodeProto, output_names: list[str], scope: Scope) -> Sequence[Value]:
        if self.functions and (function := self.functions.get(functions.get_call_key(proto))):
            return self._read_call(proto, function, scope)
        standard = proto.domain in ("", "ai.onnx")
        op = proto.op_type if standard else f"{proto.domain}.{proto.op_type}"
        output_count = len(output_names)
        while output_count and not output_names[output_count - 1]:
            output_count -= 1
        name = _get_node_name(proto, output_names)
        attributes = validation.list_attributes(proto, self.opset) if proto.attribute else []
        attrs = {attr.name: self._read_attribute(attr) for attr in attributes}
        inputs = [scope[item] if item else None for item in proto.input[:]]
        raw_node = opsets.RawNode(op, inputs, attrs, output_count, name)
        # ONNX Runtime's optimizer writes an operator of its own into the default domain.
        if standard and (op not in self.op.operators or schema_of(op)):
            validation.check_node(raw_node, attributes, self.opset)
        try:
            if op == "Constant":
                return [Value.of(_read_constant(attrs))]
            if op == "Identity":
                return [scope[proto.input[0]]]
            if onnx.GraphProto in map(type, attrs.values()):
                self._close_bodies(raw_node, scope)
            return opsets.upgrade_node(self.op, raw_node, self.opset)
        except (KeyError, TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
            raise ModelError(f"{op} node {name!r} is malformed: {error!r}") from error

    def _read_attribute(self, proto: onnx.AttributeProto) -> Any:
        if (kind := proto.type) == _TENSOR:
            return read_tensor(proto.t, self.source)
        if kind == _SPARSE_TENSOR:
            return read_sparse(proto.sparse_tensor, self.source)
        if proto.ref_attr_name:
            raise ModelError(f"attribute {proto.name!r} refers to a function's attribute outside any function")
        return decode_attribute(proto)

    def _close_bodies(self, raw_node: opsets.RawNode, scope: Scope) -> None:
        """Read the node's subgraphs, and make the outer values that they read explicit inputs."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise ModelError(f"subgraphs are nested more than {MAX_NESTING} deep")
        bodies = {key: attr for key, attr in raw_node.attrs.items() if isinstance(attr, onnx.GraphProto)}
        outer = {name: scope[name] for body in bodies.values() for name in _list_captured_names(body)}
        captured = [name for name, value in outer.items() if value.constant is None]
        for key, body in bodies.items():
            inner = {name: _create_placeholder(value) for name, value in outer.items()}
            placeholders = [inner[name] for name in captured]
            inner |= self.read_constants(body, is_main_graph=False)
            inputs = self._read_body_inputs(raw_node, body, inner)
            raw_node.attrs[key] = self.read_body(body, inner, inputs + placeholders, len(captured))
        raw_node.inputs += [outer[name] for name in captured]
        self.depth -= 1

    def _read_body_inputs(self, raw_node: opsets.RawNode, body: onnx.GraphProto, inner: Scope) -> list[Value]:
        """The values that the node gives its body, which are added to the scope `inner`."""
        listed = list(body.input)
        if raw_node.op == "If" or len(listed) != len(raw_node.inputs):  # old files list the initializers too
            constants = {item.name for item in body.initializer}
            listed = [declared for declared in listed if declared.name not in constants]
        inputs = [Value(declared.name) for declared in listed]
        for index, (declared, value) in enumerate(zip(listed, inputs, strict=True)):
            types.read_type(declared.type, value, parse_dim_name)
            rank, value.shape = value.rank, None  # it may change from one iteration to the next
            if value.dtype is None and value.declared is None and raw_node.op == "Loop":
                initial_value = raw_node.inputs[index] if index > 1 else None
                value.dtype = initial_value.dtype if initial_value else np.dtype(bool if index else np.int64)
            is_vector = raw_node.op == "Loop" and index < 2 and rank  # the counter and the condition come as scalars
            inner[value.name] = self.op.Reshape(value, [1]) if is_vector else value
        return inputs


def _get_node_name(node: onnx.NodeProto, output_names: Sequence[str] = ()) -> str:
    return node.name or next(filter(None, output_names or node.output), "")


def _create_placeholder(outer: Value) -> Value:
    value = Value(outer.name, outer.dtype, outer.shape)
    value.constant, value.items, value.declared = outer.constant, outer.items, outer.declared
    return value


def _read_constant(attrs: dict[str, Any]) -> Any:
    ((key, value),) = attrs.items()
    return np.asarray(value, _CONSTANT_TYPES.get(key.removeprefix("value_").removesuffix("s")))


def _list_input_names(node: onnx.NodeProto) -> list[str]:
    names = [name for name in node.input[:] if name]
    for attr in node.attribute[:]:
        if attr.type == _GRAPH:
            names += _list_captured_names(attr.g)
    return names


def _list_captured_names(graph: onnx.GraphProto) -> list[str]:
    own = {item.name for item in graph.input} | {item.name for item in graph.initializer}
    own.update(item.values.name for item in graph.sparse_initializer)
    own.update(name for node in graph.node for name in node.output)
    read = [name for node in graph.node for name in _list_input_names(node)] + [item.name for item in graph.output]
    return [name for name in dict.fromkeys(read) if name not in own]


def _sort_topologically(nodes: Iterable[onnx.NodeProto], scope: Scope) -> Iterator[onnx.NodeProto]:
    """Yield each node once its inputs are in `scope`: some tools save graphs unsorted."""
    # Each node has an iterator over its input names, so that a wide node resumes where it had to wait.
    waiting: dict[str, list[tuple[onnx.NodeProto, Iterator[str]]]] = {}
    for first in nodes:
        ready = [(first, iter(_list_input_names(first)))]
        while ready:
            node, names = ready.pop()
            missing = next(itertools.filterfalse(scope.__contains__, names), None)
            if missing is not None:
                waiting.setdefault(missing, []).append((node, names))
                continue
            yield node
            for name in node.output if waiting else ():
                ready += waiting.pop(name, [])
    pending_outputs = {name for blocked in waiting.values() for node, _ in blocked for name in node.output}
    for name, ((node, _), *_) in sorted(waiting.items(), key=lambda item: item[0] in pending_outputs):
        cause = "depends on a cycle in the graph" if name in pending_outputs else "has no producer"
        raise ModelError(f"{node.op_type} node {_get_node_name(node)!r} reads {name!r}, which {cause}")
