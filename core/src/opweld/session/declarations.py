"""Reads what a model declares about itself: its inputs, its outputs and its metadata."""

from collections.abc import Container, Sequence

import onnx

from opweld.formats.reader import parse_dim_name
from opweld.formats.saved import read_metadata
from opweld.ir import types
from opweld.ir.graph import Value
from opweld.session.metadata import ModelMetadata
from opweld.session.signature import DeclaredType, Input, NodeArg, Signature


def read_model_metadata(model: onnx.ModelProto) -> ModelMetadata:
    version = model.model_version if model.HasField("model_version") else 2**63 - 1  # ONNX Runtime's "none"
    graph = model.graph
    return ModelMetadata(
        model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string, version, read_metadata(model)
    )


def read_signature(graph: onnx.GraphProto) -> Signature:
    initialized = {item.name for item in graph.initializer} | {item.values.name for item in graph.sparse_initializer}
    return Signature(
        [_read_input(item) for item in graph.input if item.name not in initialized],
        [_read_input(item) for item in graph.input if item.name in initialized],
        [*map(_read_node_arg, graph.output)],
    )


def infer_outputs(signature: Signature, values: Sequence[Value]) -> None:
    input_dims = {dim for item in signature.inputs.values() for dim in item.arg.shape}
    pairs = zip(signature.outputs, values, strict=True)
    signature.outputs = [_merge_inferred(arg, value, input_dims) for arg, value in pairs]


def _read_input(proto: onnx.ValueInfoProto) -> Input:
    value = Value()
    types.read_type(proto.type, value, parse_dim_name)
    shape = None if value.shape is None else [dim if isinstance(dim, int) else repr(dim) for dim in value.shape]
    return Input(_read_node_arg(proto), _read_declared_type(proto.type), shape)


def _read_declared_type(proto: onnx.TypeProto) -> DeclaredType:
    if proto.HasField("optional_type"):
        return "optional", _read_declared_type(proto.optional_type.elem_type)
    if proto.HasField("sequence_type"):
        return "sequence", _read_declared_type(proto.sequence_type.elem_type)
    if proto.HasField("map_type"):
        key_type, value_type = proto.map_type.key_type, proto.map_type.value_type.tensor_type.elem_type
        return "map", key_type == onnx.TensorProto.STRING, value_type == onnx.TensorProto.STRING
    element_type = proto.tensor_type.elem_type
    return "tensor", types.to_numpy_dtype(element_type).name if element_type else None


def _read_node_arg(proto: onnx.ValueInfoProto) -> NodeArg:
    shape = [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in proto.type.tensor_type.shape.dim
    ]
    return NodeArg(proto.name, _format_type(proto.type), shape)


def _merge_inferred(arg: NodeArg, value: Value, input_dims: Container[object]) -> NodeArg:
    """Adds the inferred type and shape of `value`. An inferred size overrides a declared dimension name."""
    if value.dtype is None:
        return arg
    inferred = _read_node_arg(onnx.helper.make_value_info(arg.name, types.type_proto(value)))
    if value.shape is None or len(arg.shape) not in (0, value.rank):
        return NodeArg(arg.name, inferred.type, arg.shape)
    shape = [
        inferred_dim if isinstance(inferred_dim, int) or (declared is None and inferred_dim in input_dims) else declared
        for declared, inferred_dim in zip(arg.shape or [None] * len(value.shape), inferred.shape, strict=True)
    ]
    return NodeArg(arg.name, inferred.type, shape)


def _format_type(proto: onnx.TypeProto) -> str:
    if proto.HasField("sequence_type"):
        return f"seq({_format_type(proto.sequence_type.elem_type)})"
    if proto.HasField("optional_type"):
        return f"optional({_format_type(proto.optional_type.elem_type)})"
    if proto.HasField("map_type"):
        return f"map({types.get_element_type_name(proto.map_type.key_type)},{_format_type(proto.map_type.value_type)})"
    return f"tensor({types.get_element_type_name(proto.tensor_type.elem_type)})"
