"""Converts a feed value to an input's element type, or raises InputError."""

from collections.abc import Mapping
from numbers import Number
from typing import Any

import numpy as np

from opweld.errors import InputError
from opweld.ir.graph import Array, DType

STRING_KINDS = "OSTU"  # NumPy's kinds for objects, byte strings, StringDType and Unicode


def convert_to_array(value: Any, dtype: DType, name: str) -> Array:
    """A numeric array must have `dtype` already. Lists and Python numbers are converted if `dtype` can hold them."""
    is_list = isinstance(value, list | tuple)
    try:
        array = np.asarray(value, object if is_list and dtype.kind == "O" else None)
        if dtype.kind == "O" and (array.dtype.kind in STRING_KINDS or array.dtype.type is np.void):
            return convert_to_strings(array, name)
        if array.dtype.newbyteorder("=") == dtype:
            return array.astype(dtype, copy=False)
        if is_list or isinstance(value, int | float):
            if dtype.kind == "b" or "int" in dtype.name:
                return _convert_to_integers(value, array, dtype)
            if array.dtype.kind != "c" or dtype.kind == "c":
                return _convert_to_floats(value, array, dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise InputError(f"input {name!r} cannot become an array of {dtype}: {error}") from error
    raise InputError(f"input {name!r} has element type {array.dtype}; the model takes {dtype}")


def convert_to_strings(array: Array, name: str) -> Array:
    """Returns an object array of `str`."""
    if array.dtype.kind == "O" and {*map(type, array.flat)} <= {str}:
        return array
    items = array.ravel().tolist()
    if array.dtype.kind in "SV":  # fixed-width C strings, which end at the first NUL
        items = [item.partition(b"\0")[0] for item in items]
    return np.array([_convert_to_string(item, name) for item in items], object).reshape(array.shape)


def convert_map(value: Mapping[Any, Any], has_string_keys: bool, has_string_values: bool, name: str) -> dict[Any, Any]:
    """Decodes byte strings, and rejects keys of the wrong type, which would match no vocabulary entry."""
    converted = {}
    for key, item in value.items():
        if not isinstance(key, (str, bytes) if has_string_keys else Number):
            expected = "a string" if has_string_keys else "an integer"
            raise InputError(f"input {name!r} has the {type(key).__name__} key {key!r}; expected {expected}")
        converted_item = _convert_to_string(item, name) if has_string_values else item
        converted[_convert_to_string(key, name) if has_string_keys else key] = converted_item
    return converted


def _convert_to_string(item: Any, name: str) -> str:
    """Bytes are UTF-8. As in ONNX Runtime, a missing value becomes "nan" or "None", which encoders have as keys."""
    if isinstance(item, np.ndarray) and not item.ndim:
        item = item[()]
    try:
        return bytes(item).decode() if isinstance(item, bytes | bytearray | memoryview) else str(item)
    except UnicodeDecodeError as error:
        raise InputError(f"input {name!r} holds the bytes {error.object[:40]!r}; expected UTF-8 text") from error


def _convert_to_integers(value: Any, array: Array, dtype: DType) -> Array:
    # NumPy promotes a list such as [1.0, 2**63 - 1] to float64, which rounds, so its items are converted one by one.
    if array.dtype.kind not in "biu":
        items = np.array(value, object)
        array = np.array([*map(_convert_to_integer, items.flat)], object).reshape(items.shape)
    converted = array.astype(dtype)
    _check_range(array, converted.astype(object if dtype.kind == "V" else dtype) != array)
    return converted


def _convert_to_integer(item: Any) -> int:
    if item is None or (not isinstance(item, str | bytes) and int(item) != item):
        raise ValueError(f"{item} is not an integer")
    return int(item)


def _convert_to_floats(value: Any, array: Array, dtype: DType) -> Array:
    if array.dtype.kind in STRING_KINDS:
        array = np.array(value, complex if dtype.kind == "c" else float)  # None becomes NaN
    with np.errstate(over="ignore", under="ignore", invalid="ignore"):
        converted = array.astype(dtype)
    _check_range(array, (np.isfinite(array) > np.isfinite(converted)) | (np.isnan(array) > np.isnan(converted)))
    return converted


def _check_range(array: Array, is_out_of_range: Array) -> None:
    if np.any(is_out_of_range):
        raise OverflowError(f"{array[is_out_of_range].flat[0]} is out of range")
