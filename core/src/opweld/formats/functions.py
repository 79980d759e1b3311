"""Inlines a model's own functions."""

import copy
from collections.abc import Callable, Iterable

import onnx

from opweld.errors import ModelError

MAX_CALL_DEPTH = 64
MAX_INLINED_NODES = 2_000_000
MAX_INLINED_BYTES = 2**30


Key = tuple[str, str, str]


def get_call_key(call: onnx.NodeProto) -> Key:
    return call.domain, call.op_type, call.overload


def index_functions(model: onnx.ModelProto) -> dict[Key, onnx.FunctionProto]:
    return {(item.domain, item.name, item.overload): item for item in model.functions}


def instantiate_body(
    call: onnx.NodeProto, function: onnx.FunctionProto, prefix: str
) -> tuple[list[onnx.NodeProto], list[str]]:
    """The function's nodes on the call's inputs and attributes, and the names of its results.

    The function's own values get the `prefix`, which keeps them apart from those that the call reads.
    """
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise ModelError(
            f"a call of function {function.name!r} has {len(call.input)} inputs and {len(call.output)} outputs; "
            f"expected at most {len(function.input)} and {len(function.output)}"
        )
    actual = dict.fromkeys(["", *function.input], "") | dict(zip(function.input, call.input, strict=False))

    def rename_value(name: str) -> str:
        return actual.get(name, prefix + name)

    nodes = [copy.copy(node) for node in function.node]
    _bind_arguments(nodes, rename_value, {attr.name: attr for attr in (*function.attribute_proto, *call.attribute)})
    return nodes, [rename_value(name) for name in function.output]


def _bind_arguments(
    nodes: Iterable[onnx.NodeProto], rename_value: Callable[[str], str], call_attributes: dict[str, onnx.AttributeProto]
) -> None:
    for node in nodes:
        node.input[:], node.output[:] = [*map(rename_value, node.input)], [*map(rename_value, node.output)]
        for attr in list(node.attribute):
            if attr.ref_attr_name in call_attributes:
                name = attr.name
                attr.CopyFrom(call_attributes[attr.ref_attr_name])
                attr.name = name
            elif attr.ref_attr_name:
                node.attribute.remove(attr)
            elif attr.type == attr.GRAPH:
                body = attr.g
                sparse = (item.values for item in body.sparse_initializer)
                named: list[onnx.ValueInfoProto | onnx.TensorProto] = [*body.input, *body.output, *body.initializer]
                for item in (*named, *sparse):
                    item.name = rename_value(item.name)
                _bind_arguments(body.node, rename_value, call_attributes)


def check_growth(model: onnx.ModelProto) -> None:
    """Thirty functions that each call the next one twice would inline to a billion nodes."""
    functions = index_functions(model)
    inlined_sizes: dict[Key, tuple[int, int]] = {}

    def measure_nodes(nodes: Iterable[onnx.NodeProto], depth: int) -> tuple[int, int]:
        """Returns the node count and the byte size after inlining."""
        parts = []
        for node in nodes:
            parts += [measure_nodes(attr.g.node, depth + 1) for attr in node.attribute if attr.type == attr.GRAPH]
            key = get_call_key(node)
            if key in functions and key not in inlined_sizes:
                if depth >= MAX_CALL_DEPTH:
                    raise ModelError(
                        f"function {node.op_type!r} calls itself, or lies over {MAX_CALL_DEPTH} calls deep"
                    )
                inlined_sizes[key] = measure_nodes(functions[key].node, depth + 1)
            parts.append(inlined_sizes.get(key, (1, node.ByteSize() if depth else 0)))
        return sum(count for count, _ in parts), sum(byte_count for _, byte_count in parts)

    count, byte_count = measure_nodes(model.graph.node, 0)
    if count > MAX_INLINED_NODES or byte_count > MAX_INLINED_BYTES:
        raise ModelError(
            f"the model's functions inline to {count} nodes of {byte_count} bytes; "
            f"the limits are {MAX_INLINED_NODES} and {MAX_INLINED_BYTES}"
        )
