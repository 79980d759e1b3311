"""Writes nodes, which have the newest opset's meaning, in an older one: other runtimes lag behind the onnx package."""

from collections.abc import Iterable, Iterator, Mapping

import onnx

from opweld.ir.operators import OPSET, decode_attribute, get_default_attrs

# In later opsets, operators only gain attributes and inputs whose defaults keep the meaning.
MIN_SAVED_OPSET = 21


def walk_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from walk_nodes(attribute.g.node)


def find_min_opset(nodes: Iterable[onnx.NodeProto], min_opset: int) -> int:
    opset = max(MIN_SAVED_OPSET, min_opset)
    for node in walk_nodes(nodes):
        while not node.domain and opset < OPSET and not _is_valid_in_opset(node, opset):
            opset += 1
    return opset


def drop_later_defaults(nodes: Iterable[onnx.NodeProto], opsets: Mapping[str, int]) -> None:
    for node in walk_nodes(nodes):
        if onnx.defs.has(node.op_type, opsets.get(node.domain, 1), node.domain):
            known = onnx.defs.get_schema(node.op_type, opsets.get(node.domain, 1), node.domain).attributes
            for attribute in list(node.attribute):
                if attribute.name not in known and _is_default(node, attribute):
                    node.attribute.remove(attribute)


def _is_valid_in_opset(node: onnx.NodeProto, opset: int) -> bool:
    if not onnx.defs.has(node.op_type, opset):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    known = schema.attributes
    fits = len(node.input) <= schema.max_input and len(node.output) <= schema.max_output
    return fits and all(item.name in known or _is_default(node, item) for item in node.attribute)


def _is_default(node: onnx.NodeProto, attribute: onnx.AttributeProto) -> bool:
    defaults = get_default_attrs(f"{node.domain}.{node.op_type}".removeprefix("."))
    return attribute.name in defaults and bool(defaults[attribute.name] == decode_attribute(attribute))
