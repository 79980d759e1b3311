"""Casts to and from strings, and the data movement operators on string tensors."""

import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from opweld import Array, Implementation, Node, Priority, RunError, kernel, require

_INTEGER = re.compile(r"\s*[-+]?\d+", re.ASCII)


def describe_types(x: Array) -> str:
    return ", ".join(sorted({type(element).__name__ for element in x.flat}))


def _format_float(number: float) -> str:
    return f"{number:.8g}" if math.isfinite(number) else "NaN" if math.isnan(number) else f"{number}".upper()


def _parse_integer(text: str) -> int:
    """Ignores any text after the digits, such as a fraction."""
    match = _INTEGER.match(text)
    return int(match[0] if match else text)


def _wrap_input_errors(node: Node, function: Callable[..., Any]) -> Callable[..., Any]:
    node_name = str(node)

    def call_function(*inputs: Array) -> Any:
        try:
            return function(*inputs)
        except (ValueError, TypeError, IndexError, OverflowError) as error:
            raise RunError(f"{node_name}: {error}") from None

    return call_function


@kernel("Cast", "CastLike", priority=Priority.PYTHON)
def string_cast(node: Node) -> Implementation:
    source, target = node.input(0).dtype, node.output.dtype
    require(source and target and "O" in (source.kind, target.kind), "")
    assert source and target
    convert: Callable[[Any], Any]
    if target.kind == "O":
        is_integer = source.kind in "biu" or "int" in source.name
        convert = str if source.kind == "O" else "{:d}".format if is_integer else _format_float
    else:
        require(target.kind in "biuf", f"a string casts only to bool, an integer or a NumPy float type; got {target}")
        convert = float if target.kind == "f" else _parse_integer
    # Narrow integers wrap around, as in any other Cast.
    parsed_dtype = np.dtype(np.int64) if target.kind in "iu" and target.itemsize < 8 else target

    def cast_array(x: Array, *_like: Array) -> Array:
        with np.errstate(over="ignore"):
            return (
                np.array([*map(convert, x.ravel().tolist())], parsed_dtype).astype(target, copy=False).reshape(x.shape)
            )

    return _wrap_input_errors(node, cast_array)


def _reshape_array(x: Array, shape: Array, allowzero: int) -> Array:
    sizes = shape.tolist()
    if 0 in sizes and not allowzero:
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


@kernel("Concat", "Flatten", "Gather", "Reshape", "Squeeze", "Unsqueeze", "Where", priority=Priority.PYTHON)
def string_movement(node: Node) -> Implementation:
    require(node.output.dtype == "object", "")
    axis, allowzero = node.attrs.get("axis", 0), node.attrs.get("allowzero", 0)
    functions: dict[str, Any] = {
        "Concat": lambda *parts: np.concatenate(parts, axis),
        "Flatten": lambda x: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
        "Gather": lambda x, indices: np.asarray(x.take(indices, axis), object),
        "Reshape": lambda x, shape: _reshape_array(x, shape, allowzero),
        "Squeeze": lambda x, axes=(): x.squeeze(tuple(np.ravel(axes)) or None),
        "Unsqueeze": lambda x, axes: np.expand_dims(x, axes.ravel().tolist()),
        "Where": np.where,
    }
    return _wrap_input_errors(node, functions[node.op])


KERNELS = [string_cast, string_movement]
