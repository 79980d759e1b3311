"""Turns TensorProtos into arrays."""

import math
import re

import numpy as np
import onnx

from opweld.errors import ModelError, OptionError, format_unknown_name
from opweld.formats.source import Source
from opweld.ir.graph import Array, DType
from opweld.ir.types import to_numpy_dtype

MAX_SPARSE_ELEMENTS = 2**31


def read_tensor(tensor: onnx.TensorProto, source: Source, raw: memoryview | None = None) -> Array:
    """The tensor's contents; a view of the file if its bytes have NumPy's layout."""
    shape = tuple(tensor.dims)
    description = f"tensor {tensor.name!r} of shape {list(shape)}"
    try:
        dtype = to_numpy_dtype(tensor.data_type)
    except ModelError as error:
        raise ModelError(f"{description}: {error}") from None
    if any(size < 0 for size in shape):
        raise ModelError(f"{description} has a negative dimension")
    byte_count = -(-math.prod(shape) * _get_element_bits(dtype) // 8)
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        raw = source.read_external_data(tensor, byte_count)
    elif raw is None and tensor.HasField("raw_data") and dtype.kind != "O" and (data := tensor.raw_data):
        raw = memoryview(data)
    if raw is not None and len(raw) != byte_count:
        raise ModelError(f"{description} needs {byte_count} bytes of data, and has {len(raw)}")
    try:
        if raw is None and dtype.kind == "O":  # onnx's own conversion drops trailing NULs
            strings = [item.decode(errors="surrogateescape") for item in tensor.string_data]
            return np.array(strings, object).reshape(shape)
        if raw is None:
            return onnx.numpy_helper.to_array(tensor)
        if dtype.kind in "fiu" or dtype.name == "bfloat16":
            return np.frombuffer(raw, dtype).reshape(shape)
        return onnx.numpy_helper.to_array(onnx.TensorProto(data_type=tensor.data_type, dims=shape, raw_data=bytes(raw)))
    except (ValueError, TypeError, OverflowError) as error:
        raise ModelError(f"{description} has data that does not fit: {error}") from error


def read_initializers(graph: onnx.GraphProto, source: Source, *, is_main_graph: bool) -> dict[str, Array]:
    """The graph's initializers. In the main graph, those that the options supply replace the stored ones."""
    raw_data = source.raw_data if is_main_graph else {}
    supplied = source.options.initializers | source.options.external_initializers if is_main_graph else {}
    arrays = {
        tensor.name: (
            _check_replacement(supplied[tensor.name], tensor)
            if tensor.name in supplied
            else read_tensor(tensor, source, raw_data.get(index))
        )
        for index, tensor in enumerate(graph.initializer)
    }
    for sparse in graph.sparse_initializer:
        name = sparse.values.name
        declared = onnx.TensorProto(name=name, data_type=sparse.values.data_type, dims=sparse.dims)
        arrays[name] = _check_replacement(supplied[name], declared) if name in supplied else read_sparse(sparse, source)
    if is_main_graph and (unknown := sorted(source.options.external_initializers.keys() - arrays.keys())):
        raise OptionError(f"add_external_initializers: {format_unknown_name('initializer', unknown[0], arrays)}")
    return arrays


def _check_replacement(array: Array, tensor: onnx.TensorProto) -> Array:
    dtype, shape = to_numpy_dtype(tensor.data_type), tuple(tensor.dims)
    if (array.dtype, array.shape) != (dtype, shape):
        raise OptionError(
            f"the options supply {array.dtype}{list(array.shape)} for the initializer {tensor.name!r}, "
            f"expected {dtype}{list(shape)}"
        )
    return array


def _get_element_bits(dtype: DType) -> int:
    """Types of less than a byte are packed in ONNX and not in NumPy."""
    sub_byte = re.match(r"(?:u?int|float)([246])(?:_|$)", dtype.name) if dtype.itemsize == 1 else None
    return int(sub_byte[1]) if sub_byte else 8 * dtype.itemsize


def read_sparse(tensor: onnx.SparseTensorProto, source: Source) -> Array:
    values, indices = read_tensor(tensor.values, source), read_tensor(tensor.indices, source)
    description = f"sparse tensor {tensor.values.name!r}"
    if math.prod(tensor.dims) > MAX_SPARSE_ELEMENTS:
        raise ModelError(f"{description} has more than {MAX_SPARSE_ELEMENTS} elements")
    try:
        dense = np.zeros(tuple(tensor.dims), values.dtype)
        if indices.ndim == 1:
            dense.reshape(-1)[indices] = values
        else:
            dense[tuple(indices.T)] = values
    except (ValueError, IndexError) as error:
        raise ModelError(f"{description} has indices that do not fit: {error}") from error
    return dense
