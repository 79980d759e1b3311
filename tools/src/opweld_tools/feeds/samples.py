"""Generates the elements of each input, according to how the model consumes it."""

import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from opweld import Array, InputError, Node, Value

_VALUE_PRESERVING_OPS = ("Cast", "Expand", "Flatten", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_GATHER_OPS = ("Gather", "com.microsoft.GatherBlockQuantized")
_ANGLE_OPS = (*_VALUE_PRESERVING_OPS, "Add", "Concat", "Div", "Einsum", "MatMul", "Mul")

Sample = tuple[Array, str]  # with its description


def make_samples(shapes: Mapping[Value, tuple[int, ...]], seed: int, padded: bool) -> dict[str, Sample]:
    """With `padded`, each mask has zeros in part of a row."""
    rng = np.random.default_rng(seed)
    masks = {value: shape for value, shape in shapes.items() if is_mask(value)}
    token_shapes = [
        shape
        for value, shape in shapes.items()
        if _is_multibyte_integer(value) and value not in masks and len(shape) == 2
    ]
    # A mask that is longer than the tokens covers a cache too, unless it belongs to an encoder's states.
    state_dims = {
        dim for value in shapes if value.rank == 3 and not _is_multibyte_integer(value) for dim in value.known_shape()
    }
    token_count = max((shape[-1] for shape in token_shapes), default=0)
    past_lengths = {
        value: max(shape[-1] - token_count, 0) if token_shapes and value.known_shape()[-1] not in state_dims else 0
        for value, shape in masks.items()
    }
    samples = {}
    for value, shape in shapes.items():
        if value.dtype is None:
            raise InputError(
                f"input {value.name!r} cannot be generated: expected a tensor type, got a container; use --input"
            )
        try:
            if value in masks:
                array, description = _make_mask(shape, past_lengths[value], padded)
            elif shape and _is_position(value):
                array, description = _make_positions(value, shape, max(past_lengths.values(), default=0))
            else:
                array, description = _make_random_sample(value, shape, rng)
            samples[value.name] = np.asarray(array, value.dtype), description
        except (MemoryError, ValueError) as error:
            raise InputError(f"input {value.name!r} cannot have the shape {list(shape)}: {error}") from error
    return samples


def is_mask(value: Value) -> bool:
    """Whether its name contains "mask", or it is an integer matrix that reaches a Softmax or an attention."""
    if value.dtype is None or (value.rank or 0) < 2 or _get_table_sizes(value) or _is_position(value):
        return False
    is_integer = _is_multibyte_integer(value) or value.dtype.kind == "b"
    if "mask" in value.name.lower():
        return is_integer or value.rank == 2
    consumers = _iter_consumers(value, lambda node: node.op not in ("Shape", "Size"))
    return is_integer and value.rank == 2 and any(node.op.endswith(("Softmax", "Attention")) for node in consumers)


def _is_multibyte_integer(value: Value) -> bool:
    return value.dtype is not None and value.dtype.kind in "iu" and value.dtype.itemsize > 1


def _is_position(value: Value) -> bool:
    """Whether its name contains "position", or it determines a rotation angle."""
    consumers = _iter_consumers(value, lambda node: node.op in _ANGLE_OPS)
    is_rotation = (node.op in ("Sin", "Cos") or node.op.endswith("RotaryEmbedding") for node in consumers)
    return _is_multibyte_integer(value) and ("position" in value.name.lower() or any(is_rotation))


def _is_divisor(value: Value) -> bool:
    """A scalar divisor, such as a speech rate, scales the output's length without bound as it approaches 0."""
    consumers = list(_iter_consumers(value, lambda node: node.op in _VALUE_PRESERVING_OPS))
    aliases = {value, *(node.output for node in consumers if node.op in _VALUE_PRESERVING_OPS)}
    return any(node.op == "Div" and node.input(1) in aliases for node in consumers)


def _iter_consumers(start: Value, propagates: Callable[[Node], bool]) -> Iterator[Node]:
    """Yields the consumers of `start`, and recursively those of each consumer for which `propagates` is true."""
    visited, pending = set(), list(start.users)
    while pending:
        node = pending.pop()
        if node not in visited:
            visited.add(node)
            yield node
            pending += [user for value in node.outputs for user in value.users] if propagates(node) else []


def _make_mask(shape: tuple[int, ...], past_length: int, padded: bool) -> Sample:
    """The last row is the shortest. A cache is padded at the start, so that no new token is fully masked."""
    mask = np.ones(shape, bool)
    if not padded or not mask.size:
        return mask, "all 1"
    max_padding = (past_length or shape[-1]) // 3
    for row, count in enumerate(np.linspace(max_padding, 0, len(mask), dtype=int)[::-1]):
        mask[row, ..., slice(count) if past_length else slice(shape[-1] - count, None)] = False
    return mask, f"a mask with up to {max_padding} zeros at the {'start' if past_length else 'end'} of a row"


def _make_positions(value: Value, shape: tuple[int, ...], first: int) -> Sample:
    positions = np.arange(first, first + shape[-1]) + (shape[-1] == 1 and not first)  # position 0 rotates nothing
    positions %= min(_get_table_sizes(value), default=0) or np.iinfo(np.int64).max
    return np.tile(positions, (*shape[:-1], 1)), f"positions from {positions[0] if positions.size else first} on"


def _make_random_sample(value: Value, shape: tuple[int, ...], rng: np.random.Generator) -> Sample:
    """Indices stay inside their table. Other multibyte integers are lengths or counts, for which 1 is valid."""
    dtype = np.dtype(value.dtype)
    if dtype.kind == "O":
        return np.full(shape, "text", dtype), 'all "text"'
    if dtype.kind not in "iub" and not (math.prod(shape) == 1 and _is_divisor(value)):
        return rng.random(shape, np.float32), "random from 0 to 1"
    limit = min(_get_table_sizes(value), default=2**8 if dtype.itemsize == 1 else 0)
    if limit and dtype.kind in "iu":
        max_index = min(limit - 1, np.iinfo(dtype.name).max)
        return rng.integers(0, max_index, shape, dtype, endpoint=True), f"random from 0 to {max_index}"
    return np.ones(shape, dtype), "all 1"


def _get_table_sizes(value: Value) -> list[int]:
    """The lengths of the axes that a value indexes."""
    sizes = []
    for node in value.users:
        if node.op in _GATHER_OPS and node.input(1) is value and (table := node.input(0).shape):
            length = table[node.attrs.get("axis", node.attrs.get("gather_axis", 0))]
            sizes.append(length if isinstance(length, int) else 1)
        elif node.op in _VALUE_PRESERVING_OPS and node.input(0) is value:
            sizes += _get_table_sizes(node.output)
    return sizes
