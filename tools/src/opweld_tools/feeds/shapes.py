"""Chooses shapes that a model accepts, for generated inputs."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from opweld import ELEMENTWISE, Graph, InputError, Node, Value, dims
from opweld.tooling import ModelSource, format_unknown_name
from opweld_tools.feeds.samples import is_mask

ALL_INPUTS = ""
DEFAULT_BATCH, DEFAULT_SIZE, IMAGE_SIDE, AUDIO_SAMPLES = 1, 64, 224, 16000
PADDED_BATCH = 2
MAX_VISITED_NODES = 64
GROUP_QUERY = "com.microsoft.GroupQueryAttention"

Shapes = Mapping[str, tuple[int, ...]]  # by input, by named dimension, or for ALL_INPUTS


def parse_shapes(items: Sequence[str]) -> Shapes:
    """Reads `NAME=2x3`, `NAME=2,3`, `NAME=[2, 3]` and the same without a name."""
    shapes = {}
    for item in items:
        name, _, sizes = item.rpartition("=")
        parts = re.split(r"\s*[xX,]\s*", sizes.strip("[]() ").removesuffix(","))
        if not all(part.isdecimal() for part in parts):
            raise InputError(f"invalid --shape {item!r}; expected NAME=1x128, with one option for each input")
        shapes[name.strip()] = tuple(map(int, parts))
    return shapes


def choose_shapes(
    graph: Graph, inputs: Sequence[Value], source: ModelSource, shapes: Shapes, padded: bool
) -> dict[Value, tuple[int, ...]]:
    """With `padded`, a batch that has a mask gets several rows, so that they can differ in length."""
    sizes = _get_named_sizes(inputs, shapes)
    chosen = {value.name: shape for value in inputs if (shape := _get_requested_shape(value, shapes)) is not None}
    if ALL_INPUTS in shapes and shapes[ALL_INPUTS] not in chosen.values():
        declared = {name: item.shape for name, item in source.inputs.items()}
        raise InputError(f"the shape {list(shapes[ALL_INPUTS])} fits no input; the model takes {declared}")
    for value in inputs:
        for dim, size in zip(value.shape or (), chosen.get(value.name, ()), strict=False):
            sizes.setdefault(repr(dim), size)
    _match_mask_to_cache(graph, source, sizes)
    # GroupQueryAttention takes several new tokens after a cache only in a batch of one.
    if padded and all(node.op != GROUP_QUERY for node in graph.nodes()):
        for mask in filter(is_mask, inputs):
            sizes.setdefault(repr(mask.known_shape()[0]), PADDED_BATCH)
    # Integers first: a float mask has the length of the token ids, not that of audio samples.
    for value in sorted(inputs, key=lambda item: item.dtype is not None and item.dtype.kind == "f"):
        chosen[value.name] = chosen.get(value.name) or _get_default_shape(value, sizes)
    return {value: chosen[value.name] for value in inputs}


def _match_mask_to_cache(graph: Graph, source: ModelSource, sizes: dict[str, int]) -> None:
    """A decoder returns a cache of length past + new, and its mask has that length under another dimension name."""
    tokens = [value.shape[1] for value in graph.inputs if value.shape and value.rank == 2 and value.dtype != np.float32]
    lengths = [dim for dim in dict.fromkeys(tokens) if isinstance(dim, dims.Expr)]
    states = dict.fromkeys(dim for value in graph.inputs if (value.rank or 0) > 2 for dim in value.known_shape())
    caches = [dim for dim in states if isinstance(dim, dims.Expr) and dim not in lengths]
    output_dims = {dim for value in graph.outputs for dim in value.shape or ()}
    # Where the operators do not show it, the file does: an output has the mask's length where a cache has its own.
    masked = {repr(mask.known_shape()[-1]) for mask in filter(is_mask, graph.inputs)}
    pairs = itertools.product((item.shape for item in source.inputs.values()), source.outputs)
    axis_pairs = (zip(cache, output.shape, strict=True) for cache, output in pairs if len(cache) == len(output.shape))
    growing_dims = {(past, total) for axes in axis_pairs for past, total in axes if total in masked}
    for new, total, past in itertools.product(lengths, lengths, caches):
        if new != total and (past + new in output_dims or (repr(past), repr(total)) in growing_dims):
            count = sizes.setdefault(repr(new), 1 if repr(total) in sizes else DEFAULT_SIZE)
            past_length = max(sizes[repr(total)] - count, 0) if repr(total) in sizes else DEFAULT_SIZE
            sizes.setdefault(repr(total), count + sizes.setdefault(repr(past), past_length))


def _get_named_sizes(inputs: Sequence[Value], shapes: Shapes) -> dict[str, int]:
    names = {value.name for value in inputs}
    named_dims = {repr(dim) for value in inputs for dim in value.shape or () if isinstance(dim, dims.Expr)}
    sizes = {}
    for name in shapes.keys() - names - {ALL_INPUTS}:
        if name not in named_dims:
            raise InputError(format_unknown_name("input or dimension", name, names | named_dims))
        if len(shapes[name]) != 1:
            raise InputError(f"{name!r} is a dimension, so expected one size; got {list(shapes[name])}")
        sizes[name] = shapes[name][0]
    return sizes


def _get_requested_shape(value: Value, shapes: Shapes) -> tuple[int, ...] | None:
    common = shapes.get(ALL_INPUTS)
    if common is not None and value.shape is not None:
        pairs = zip(value.shape, common, strict=False)
        if len(common) != value.rank or any(isinstance(dim, int) and dim != size for dim, size in pairs):
            common = None
    return shapes.get(value.name, common)


def _get_default_shape(value: Value, sizes: dict[str, int]) -> tuple[int, ...]:
    if value.shape is None:
        raise InputError(f"input {value.name!r} declares no shape; expected --shape or --input for it")
    return tuple(
        dim if isinstance(dim, int) else sizes.setdefault(repr(dim), _estimate_size(value, axis))
        for axis, dim in enumerate(value.shape)
    )


def _estimate_size(value: Value, axis: int) -> int:
    shape = value.known_shape()
    for node in _iter_consumers(value):
        weights = node.input(1).constant if node.op in ("Conv", "MatMul") else None
        if weights is not None and node.op == "Conv" and axis == 1:
            return int(weights.shape[1] * node.attrs["group"])
        if weights is not None and node.op == "MatMul" and weights.ndim == 2 and axis == len(shape) - 1:
            return len(weights)
    for node in value.users:
        if node.op == GROUP_QUERY and axis == len(shape) - 1 == 3 and (size := _get_head_size(node)):
            return size
    if axis == 0:
        return DEFAULT_BATCH
    if size := _infer_broadcast_size(value, axis, set()):
        return size
    if len(shape) == 4 and axis > 1 and not any(isinstance(dim, int) for dim in shape[2:]):
        return IMAGE_SIDE
    return AUDIO_SAMPLES if len(shape) == 2 and value.dtype == np.float32 else DEFAULT_SIZE


def _infer_broadcast_size(value: Value, axis: int, visited: set[Node]) -> int | None:
    """Follows an axis to a constant that it must broadcast with, such as a table of positions after convolutions."""
    for node in value.users:
        if node in visited or len(visited) >= MAX_VISITED_NODES or node.output.rank != value.rank:
            continue
        visited.add(node)
        size = None
        if node.op == "Transpose":
            permutation = list(node.attrs.get("perm") or reversed(range(len(value.known_shape()))))
            size = _infer_broadcast_size(node.output, permutation.index(axis), visited)
        elif node.op == "Conv" and axis > 1 and node.input(0) is value:
            output_size = _infer_broadcast_size(node.output, axis, visited)
            size = output_size and _compute_conv_input_size(node, axis - 2, output_size)
        elif node.op in ELEMENTWISE:
            index = axis - len(value.known_shape())
            shapes = (item.constant.shape for item in node.operands if item.constant is not None)
            size = max((shape[index] for shape in shapes if len(shape) >= -index), default=1)
            size = size if size > 1 else _infer_broadcast_size(node.output, axis, visited)
        if size:
            return size
    return None


def _compute_conv_input_size(conv: Node, spatial_axis: int, output_size: int) -> int | None:
    """Of the sizes that give `output_size`, returns the nearest to `output_size * stride`."""
    kernel_shape = dims.static((conv.input(1).shape or ())[2:])
    if not kernel_shape:
        return None
    rank = len(kernel_shape)
    stride, dilation = ((conv.attrs.get(name) or [1] * rank)[spatial_axis] for name in ("strides", "dilations"))
    if conv.attrs.get("auto_pad", "").startswith("SAME"):
        return int(output_size * stride)
    padding = sum((conv.attrs.get("pads") or ())[spatial_axis::rank])
    min_size = (output_size - 1) * stride + (kernel_shape[spatial_axis] - 1) * dilation + 1 - padding
    return int(min(max(output_size * stride, min_size), min_size + stride - 1))


def _get_head_size(attention: Node) -> int | None:
    """From the width of the queries, which may hold the keys and values too."""
    head_count, shape = attention.attrs.get("num_heads", 0), attention.input(0).shape
    head_count += 0 if attention.optional(1) else 2 * attention.attrs.get("kv_num_heads", 0)
    return shape[-1] // head_count if head_count > 0 and shape and isinstance(shape[-1], int) else None


def _iter_consumers(value: Value) -> Iterator[Node]:
    """The nodes whose first input is this value, or it in another element type."""
    for node in value.users:
        if node.optional(0) is value:
            yield from _iter_consumers(node.output) if node.op == "Cast" else [node]
