"""A fused node's attributes as ONNX's, without loss."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx

from opweld.ir.operators import decode_attribute
from opweld.rewrite.post_ops import PostOp

JSON_SUFFIX = "_json"


def encode_attribute(name: str, value: Any) -> onnx.AttributeProto:
    """In ONNX's own type where one holds the value exactly, else as JSON. TypeError if neither does."""
    if not name.endswith(JSON_SUFFIX):
        if isinstance(value, np.ndarray):
            return onnx.helper.make_attribute(name, onnx.numpy_helper.from_array(value))
        if name == "post_ops" and isinstance(value, tuple) and all(isinstance(item, PostOp) for item in value):
            entries = [f"{kind} {float(a)} {float(b)}" if a or b else kind for kind, a, b in value]
            return onnx.helper.make_attribute(name, entries, attr_type=onnx.AttributeProto.STRINGS)
        if name != "post_ops" and _has_onnx_type(value):
            return onnx.helper.make_attribute(name, value)
    return onnx.helper.make_attribute(name + JSON_SUFFIX, json.dumps(_to_json(value)))


def decode_attributes(attributes: Iterable[onnx.AttributeProto]) -> dict[str, Any]:
    attrs: dict[str, Any] = {}
    for proto in attributes:
        value = decode_attribute(proto)
        if proto.name.endswith(JSON_SUFFIX):
            attrs[proto.name.removesuffix(JSON_SUFFIX)] = json.loads(value, object_hook=_from_json)
        elif proto.name == "post_ops":
            attrs[proto.name] = tuple(PostOp(kind, *map(float, numbers)) for kind, *numbers in map(str.split, value))
        else:
            attrs[proto.name] = onnx.numpy_helper.to_array(value) if proto.type == proto.TENSOR else value
    return attrs


def _has_onnx_type(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(type(item) is int for item in value)
    if type(value) is float:
        with np.errstate(over="ignore"):
            return float(np.float32(value)) == value
    return type(value) in (int, str)


def _to_json(value: Any) -> Any:
    if isinstance(value, PostOp):
        return {"post_op": _to_json(list(value))}
    if type(value) is tuple:
        return {"tuple": _to_json(list(value))}
    if type(value) is list:
        return [_to_json(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(
        f"an attribute of type {type(value).__name__} cannot be saved; expected a scalar, str, list or tuple"
    )


def _from_json(entry: dict[str, Any]) -> Any:
    return PostOp(*entry["post_op"]) if "post_op" in entry else tuple(entry["tuple"])
