"""Converts between ONNX's TypeProto and a value's element type and shape."""

from collections.abc import Callable

import onnx

from opweld.errors import ModelError
from opweld.ir import dims
from opweld.ir.graph import DType, Value


def to_numpy_dtype(element_type: int) -> DType:
    try:
        return onnx.helper.tensor_dtype_to_np_dtype(element_type)
    except KeyError:
        raise ModelError(f"{element_type} is not an ONNX element type") from None


def get_element_type_name(element_type: int) -> str:
    """As ONNX's schemas spell it: "float", "int64"."""
    known = element_type in onnx.TensorProto.DataType.values()
    return onnx.TensorProto.DataType.Name(element_type).lower() if known else "?"


def read_type(proto: onnx.TypeProto, value: Value, resolve_dim: Callable[[str], dims.Dim]) -> None:
    """Set a value's type and shape. `resolve_dim` gives the dimension that a name stands for."""
    if not proto.HasField("tensor_type"):
        value.declared = proto if proto.WhichOneof("value") else None
        return
    tensor = proto.tensor_type
    if tensor.elem_type:
        value.dtype = to_numpy_dtype(tensor.elem_type)
    if tensor.HasField("shape"):
        value.shape = tuple(
            dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else resolve_dim(dim.dim_param)
            for dim in tensor.shape.dim
        )


def type_proto(value: Value) -> onnx.TypeProto:
    if value.dtype is None:
        return value.declared or onnx.TypeProto()
    shape = None if value.shape is None else [dim if isinstance(dim, int) else repr(dim) for dim in value.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(value.dtype), shape)
