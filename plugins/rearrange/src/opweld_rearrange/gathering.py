"""Reshape, Transpose, Slice and Concat of one tensor, which copy it several times  ->  one Gather of its rows

Rolls, window partitions and the folding of patches are such chains. The pass applies a chain to the element indices
of one image, which gives the number of copied elements and the source of each output row.
"""

import heapq
import math
from collections import Counter
from collections.abc import Mapping

import numpy as np

from opweld import Array, Builder, Context, Decline, Node, Priority, Value, dims, require
from opweld_rearrange.layouts import CHANNELS_LAST_OPS, has_convolution_consumer

RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
MOVEMENT_OPS = (*RESHAPES, "Transpose", "Slice", "Concat")
MIN_ROW_LENGTH = 16
MAX_ELEMENT_COUNT = 1 << 22  # of one image
MAX_OPEN_NODES = 256  # that the search adds to a chain without reaching a single input


def gather_moves(context: Context) -> None:
    nodes = context.graph.nodes()
    node_indices = {
        node: index for index, node in enumerate(nodes) if node.op in MOVEMENT_OPS and node.output.items is None
    }
    seen: set[Node] = set()
    for last in reversed(node_indices):
        if last.attached and last not in seen:
            chain = _find_chain(last, node_indices)
            seen.update(chain)
            if sum(node.op in (*RESHAPES, "Concat") for node in chain) > 1:
                try:
                    if result := _build_gather(context, chain):
                        context.replace(last, result)
                except Decline as decline:
                    context.decline(last, str(decline))


def _get_data_inputs(node: Node) -> list[Value]:
    return node.operands if node.op == "Concat" else node.operands[:1]


def _find_chain(last: Node, node_indices: Mapping[Node, int]) -> list[Node]:
    """The largest subgraph with one data input whose only output is that of `last`, in topological order."""
    members, pending, inputs = dict[Node, None](), [(0, last)], set[Value]()
    chain_length = fixed_input_count = 0  # a fixed input's producer cannot join
    while pending and fixed_input_count < 2 and len(members) < chain_length + MAX_OPEN_NODES:
        node = heapq.heappop(pending)[1]
        if node is not last and (node.output.is_output or not all(user in members for user in node.output.users)):
            fixed_input_count += 1
            continue
        members[node] = None
        for value in set(_get_data_inputs(node)) - inputs:
            inputs.add(value)
            if value.producer and value.producer in node_indices:
                heapq.heappush(pending, (-node_indices[value.producer], value.producer))
            else:
                fixed_input_count += 1
        inputs.discard(node.output)
        if len(inputs) == 1:
            chain_length = len(members)
    return list(members)[:chain_length][::-1]


def _get_batch_dim(x: Value) -> dims.Dim:
    """The symbol that the first axis is a multiple of, or 1."""
    first = (*x.known_shape(), 1)[0]
    return 1 if isinstance(first, int) else dims.floor_divide(first, math.gcd(*(n for _, n in dims.get_terms(first))))


def _get_sample_shape(value: Value, batch: dims.Dim) -> list[int]:
    """The shape for a batch of one."""
    first, *rest = value.known_shape() or (dims.make_unknown(),)
    sizes = dims.static([dims.divide_exactly(first, batch) or dims.make_unknown(), *rest])
    if sizes is None:
        raise Decline(f"all dimensions except the batch must be static; got shape {value.shape}")
    require(
        0 < math.prod(sizes) <= MAX_ELEMENT_COUNT,
        f"expected 1 to {MAX_ELEMENT_COUNT} elements per image; got shape {sizes}",
    )
    return sizes


def _apply_node(node: Node, parts: list[Array], batch: dims.Dim) -> Array:
    x, sizes = parts[0], _get_sample_shape(node.output, batch)
    if node.op in RESHAPES:
        require(math.prod(sizes) == x.size, f"{node.op} must preserve {x.size} elements; got shape {sizes}")
        return x.reshape(sizes)
    if node.op == "Transpose":
        return x.transpose(node.attrs.get("perm"))
    if node.op == "Concat":
        axes = [node.attrs["axis"] % x.ndim]
        require(
            len({tuple(np.delete(part.shape, axes)) for part in parts}) == 1,
            f"Concat inputs may differ only on axis {axes[0]}; got {[part.shape for part in parts]}",
        )
        result = np.concatenate(parts, axes[0])
    else:
        starts, ends = (node.input(index).known_constant("a Slice parameter").tolist() for index in (1, 2))
        axes, steps = (
            operand.known_constant("a Slice parameter").tolist() if (operand := node.optional(index)) else default
            for index, default in ((3, list(range(len(starts)))), (4, [1] * len(starts)))
        )
        require(min(steps, default=1) > 0, f"Slice steps must be positive; got {steps}")
        axes = [axis % x.ndim for axis in axes]
        slices = dict(zip(axes, map(slice, starts, ends, steps, strict=False), strict=False))
        result = x[tuple(slices.get(axis, slice(None)) for axis in range(x.ndim))]
    require(batch == 1 or 0 not in axes, f"{node.op} must not operate on the batch axis; got axes {axes}")
    require(list(result.shape) == sizes, f"{node.op} must produce its inferred shape {sizes}; got {result.shape}")
    return result


def _get_memory_order(rank: int, channels_last: bool) -> list[int]:
    """The axes from the outermost to the innermost."""
    return [0, *range(2, rank), 1] if channels_last and rank > 2 else list(range(rank))


def _permute_axes(op: Builder, x: Value, order: list[int]) -> Value:
    return x if order == sorted(order) else op.Transpose(x, perm=order)


def _build_gather(context: Context, chain: list[Node]) -> Value | None:
    x, y, op = _get_data_inputs(chain[0])[0], chain[-1].output, context.op
    if x.constant is not None or x.shape is None or dims.static(x.shape[1:]) is None:
        return None
    batch = _get_batch_dim(x)
    sizes = _get_sample_shape(x, batch)
    order = _get_memory_order(len(sizes), bool(x.made_by(*CHANNELS_LAST_OPS)))
    element_indices = np.arange(math.prod(sizes), dtype=np.int32).reshape([sizes[axis] for axis in order])
    arrays, copied_count = {x: element_indices.transpose(np.argsort(order).tolist())}, 0
    use_counts = Counter(value for node in chain for value in _get_data_inputs(node))
    for node in chain:
        parts = [arrays[value] for value in _get_data_inputs(node)]
        result = arrays[node.output] = _apply_node(node, parts, batch)
        copied_count += 0 if np.may_share_memory(result, parts[0]) else result.size
        for value in _get_data_inputs(node):
            use_counts[value] -= 1
            if not use_counts[value]:
                del arrays[value]
    for_convolution = has_convolution_consumer(y)
    output_order = _get_memory_order(result.ndim, for_convolution)
    result = result.transpose(output_order)
    copied_count += result.size * (for_convolution and not result.flags.c_contiguous)
    if copied_count < 2 * result.size:
        return None
    flat = result.ravel()
    starts = np.flatnonzero(np.diff(flat) != 1) + 1
    row_length = int(
        np.gcd.reduce([element_indices.size, flat.size, flat[0], *map(np.gcd.reduce, (starts, flat[starts]))])
    )
    require(
        row_length >= MIN_ROW_LENGTH,
        f"expected contiguous rows of at least {MIN_ROW_LENGTH} elements; got {row_length}",
    )
    for node in chain:
        context.require_ours(node, up_to=Priority.LIBRARY)
    rows = op.Reshape(_permute_axes(op, x, order), [-1, element_indices.size // row_length, row_length])
    gathered = op.Gather(rows, (flat[::row_length] // row_length).astype(np.int64), axis=1)
    return _permute_axes(op, op.Reshape(gathered, [-1, *result.shape[1:]]), np.argsort(output_order).tolist())
