"""Old exporters wrote names in Latin-1. Protobuf returns such a name as bytes, so it is decoded to str."""

from typing import Any

import onnx


def decode_names(model: onnx.ModelProto) -> None:
    _decode_message(model, skip="graph")
    _decode_graph(model.graph)


def _decode_graph(graph: onnx.GraphProto) -> None:
    """Visits every field only in messages that have an undecoded name, to keep loading fast."""
    graph.name, graph.doc_string = _decode_name(graph.name), _decode_name(graph.doc_string)
    item: Any
    for item in (*graph.input, *graph.output, *graph.sparse_initializer):
        _decode_message(item)
    for item in (*graph.initializer, *graph.value_info):
        if isinstance(item.name, bytes):
            item.name = _decode_name(item.name)
    for node in graph.node:
        if bytes in map(type, (node.name, *node.input[:], *node.output[:])):
            _decode_message(node)
        for attribute in node.attribute if node.op_type in ("If", "Loop", "Scan", "SequenceMap") else ():
            if attribute.HasField("g"):
                _decode_graph(attribute.g)


def _decode_message(message: Any, skip: str = "") -> None:
    for field, value in message.ListFields():
        if field.type == field.TYPE_STRING:
            if isinstance(value, bytes):
                setattr(message, field.name, _decode_name(value))
            elif not isinstance(value, str):
                value[:] = map(_decode_name, list(value))
        elif field.type == field.TYPE_MESSAGE and field.name != skip:
            for part in [value] if hasattr(value, "ListFields") else value:
                _decode_message(part)


def _decode_name(name: str | bytes) -> str:
    return name.decode("latin-1") if isinstance(name, bytes) else name
