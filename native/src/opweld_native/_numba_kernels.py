"""Kernels that are written in Python and compiled by Numba, which is imported only once such a kernel is chosen."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from opweld import Array, Node, Recipe, Value, require
from opweld_native import _native
from opweld_native.capsules import from_capsule

DTYPES = ("float32", "float64", "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

type TensorType = tuple[np.dtype[Any], int]  # an element type and a rank


class CompileError(Exception):
    """Numba is missing, or cannot compile a function. The executor quotes its repr in a PluginError."""

    def __repr__(self) -> str:
        return str(self)  # keeps the line breaks of Numba's diagnostic


def from_numba(
    node: Node,
    function: Callable[..., None],
    arguments: Sequence[Any] = (),
    *,
    inputs: Sequence[Value | None] | None = None,
    parallel_axes: int | None = -1,
    shape_function: Callable[..., Any] | None = None,
    channels_last: bool = False,
    work_per_element: float = 1.0,
    jit_options: Mapping[str, Any] | None = None,
) -> Recipe:
    """The recipe that calls `function(begin, end, *inputs, *outputs, *arguments)` on the session's threads.

    The ranges [begin, end) cover the flattened axes `shape[:parallel_axes]` of the first output. Declines a node whose
    element types or ranks are unknown or unsupported. docs/native-kernels.md describes each parameter.
    """
    inputs = list(node.inputs if inputs is None else inputs)
    options = {"boundscheck": True, "error_model": "numpy", **(jit_options or {})}
    if options.get("parallel"):
        raise ValueError("jit_options must not set 'parallel': the function already runs on the session's threads")
    if not 0 < work_per_element < math.inf:
        raise ValueError(f"work_per_element must be positive and finite; got {work_per_element}")
    input_types = [None if value is None else _get_tensor_type(value) for value in inputs]
    output_types = [_get_tensor_type(value) for value in node.outputs]
    output_shapes = [_resolve_shape(value, inputs) for value in node.outputs]
    for value, shape in zip(node.outputs, output_shapes, strict=True):
        require(
            shape_function or None not in shape,
            f"without a shape_function, each size of output {value.name!r} must be fixed or equal an input's; "
            f"got {value.shape}",
        )

    def make_capsule() -> object:
        try:
            from opweld_native import _numba_codegen  # noqa: PLC0415 (Numba is optional)
        except ImportError as error:
            raise CompileError(f"it requires Numba: pip install 'opweld-native[numba]' ({error})") from error

        arrays = [_copy_argument(index, argument) for index, argument in enumerate(arguments)]
        signature = _numba_codegen.Signature(
            tuple(input_types), tuple(output_types), tuple((array.dtype, array.ndim) for array in arrays)
        )
        body = _numba_codegen.compile_body(function, signature, options)
        shapes = shape_function and _numba_codegen.compile_shape_function(shape_function, signature, options)
        return _native.make_numba_capsule(
            (body, shapes, arrays),
            body.address,
            shapes.address if shapes else 0,
            [(_get_type_code(item[0]), item[1]) if item else (0, 0) for item in input_types],
            [(_get_type_code(dtype), shape) for (dtype, _), shape in zip(output_types, output_shapes, strict=True)],
            [field for array in arrays for field in (array.ctypes.data, *array.shape)],
            len(output_shapes[0][:parallel_axes]),
            work_per_element,
            channels_last,
        )

    return from_capsule(make_capsule, inputs)


def _get_tensor_type(value: Value) -> TensorType:
    require(
        value.dtype is not None and value.dtype.name in DTYPES,
        f"Numba requires {value.name!r} to be float32, float64, an integer type or bool; got {value.dtype}",
    )
    return np.dtype(value.dtype), len(value.known_shape())


def _get_type_code(dtype: np.dtype[Any]) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


def _resolve_shape(output: Value, inputs: Sequence[Value | None]) -> list[int | tuple[int, int] | None]:
    """Each size as a number, as the input and axis that have it, or as None."""
    sources = {
        dim: (index, axis)
        for index, value in enumerate(inputs)
        if value
        for axis, dim in enumerate(value.known_shape())
    }
    return [dim if isinstance(dim, int) else sources.get(dim) for dim in output.known_shape()]


def _copy_argument(index: int, argument: Any) -> Array:
    array = np.array(argument, order="C")
    if array.dtype.name not in DTYPES or not array.dtype.isnative:
        raise CompileError(
            f"arguments[{index}] must be a number, a sequence of numbers or an array of {', '.join(DTYPES)}; "
            f"got {type(argument).__name__} with dtype {array.dtype}"
        )
    return array
