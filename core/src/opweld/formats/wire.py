"""Parses a model without copying its weights.

Protobuf would copy every tensor twice and refuses files over 2 GB. So the large initializers' bytes are
removed from the message first and returned as views; protobuf parses the rest.
"""

from collections.abc import Iterator

import onnx
from google.protobuf.message import DecodeError

GRAPH, INITIALIZER, RAW_DATA = 7, 5, 9  # field numbers in ModelProto, GraphProto and TensorProto
VARINT, FIXED64, LENGTH_DELIMITED, FIXED32 = 0, 1, 2, 5
MIN_MAPPED_BYTES = 1024


def parse_model(data: memoryview) -> tuple[onnx.ModelProto, dict[int, memoryview]]:
    """Returns the model, and the raw data that was removed from it, by initializer index."""
    model = onnx.ModelProto()
    raw_data: dict[int, memoryview] = {}
    for graph in _merge_except_field(model, data, GRAPH):
        model.graph.SetInParent()
        offset = 0
        for start, payload, end in _find_fields(graph, INITIALIZER):
            if end - payload >= MIN_MAPPED_BYTES:
                model.graph.MergeFromString(bytes(graph[offset:start]))
                offset = end
                for raw in _merge_except_field(model.graph.initializer.add(), graph[payload:end], RAW_DATA)[-1:]:
                    raw_data[len(model.graph.initializer) - 1] = raw
        model.graph.MergeFromString(bytes(graph[offset:]))
    return model, raw_data


def _merge_except_field(
    message: onnx.ModelProto | onnx.TensorProto, data: memoryview, field_number: int
) -> list[memoryview]:
    """Parse `data` into `message`, except the payloads of one field, which are returned."""
    payloads, retained, offset = [], [], 0
    for start, payload, end in _find_fields(data, field_number):
        retained.append(data[offset:start])
        payloads.append(data[payload:end])
        offset = end
    message.MergeFromString(b"".join([*retained, data[offset:]]))
    return payloads


def _find_fields(data: memoryview, field_number: int) -> Iterator[tuple[int, int, int]]:
    offset, size = 0, len(data)
    while offset < size:
        start = offset
        tag, offset = (data[offset], offset + 1) if data[offset] < 0x80 else _read_varint(data, offset)
        wire_type = tag & 7
        if wire_type == LENGTH_DELIMITED:
            length, payload = _read_varint(data, offset)
            offset = payload + length
            if tag >> 3 == field_number and offset <= size:
                yield start, payload, offset
        elif wire_type == VARINT and tag:
            offset = _read_varint(data, offset)[1]
        elif wire_type in (FIXED64, FIXED32):
            offset += 8 if wire_type == FIXED64 else 4
        else:
            raise DecodeError(f"it holds a kind of field that ONNX does not use: tag {tag} at offset {start}")
    if offset > size:
        raise DecodeError(f"a field ends at offset {offset} of {size} bytes, so it may be truncated")


def _read_varint(data: memoryview, offset: int) -> tuple[int, int]:
    result = shift = 0
    while offset < len(data) and shift < 70:
        byte = data[offset]
        offset += 1
        result |= (byte & 0x7F) << shift
        if byte < 0x80:
            return result, offset
        shift += 7
    raise DecodeError(f"a varint is incomplete at offset {offset}, so it may be truncated")
