"""Maps the token axis of a node's output to the token axes of its inputs.

A row is the slice of a tensor for one token of one sequence. Axis 0 is the batch axis, and `axis` the token axis.
"""

from collections.abc import Mapping
from typing import NamedTuple

import opweld_native as native
from opweld import ELEMENTWISE, REDUCTIONS, Node, Operator, Value, dims
from opweld_native import costs

RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
ATTENTION = "FusedAttention"
ATTENTION_TOKEN_AXIS = 2


class InputAxis(NamedTuple):
    """The token axis of an input, counted after broadcasting has added `prepended_axes` leading axes."""

    axis: int
    prepended_axes: int = 0


InputAxes = dict[int, InputAxis]  # by input index; every output row reads the remaining inputs in full


def get_input_axes(node: Node, axis: int, operators: Mapping[str, Operator]) -> InputAxes | None:
    """Returns None if an output row may depend on other rows."""
    values = [*node.operands, *node.outputs]
    if any(x.shape is None or x.dtype is None or x.dtype.name not in native.ELEMENT_TYPES for x in values):
        return None
    rank = len(node.output.known_shape())
    if operator := operators.get(node.op):
        rows = operator.rows and operator.rows(node)
        if not rows or axis >= rows.leading:
            return None
        indices, parameters = ({*map(node.get_input_index, names)} for names in (rows.indices, rows.parameters))
        ranks = {index: rows.leading if index in indices else rank for index in range(len(node.inputs))}
        return _get_broadcast_axes(
            node, axis, {index: broadcast_rank for index, broadcast_rank in ranks.items() if index not in parameters}
        )
    if node.op in ELEMENTWISE or (
        node.op in ("LayerNormalization", "RMSNormalization") and _get_first_normalized_axis(node) > axis
    ):
        return _get_broadcast_axes(node, axis, dict.fromkeys(range(len(node.inputs)), rank))
    if node.op in RESHAPES:
        return _get_reshape_axes(node, axis)
    if node.op == "Transpose":
        return {0: InputAxis(node.attrs["perm"][axis])} if node.attrs["perm"][0] == 0 else None
    if node.op == "MatMul":
        return {0: InputAxis(axis)} if node.input(1).rank == 2 and axis < rank - 1 else None
    operated_axes = _get_operated_axes(node)
    if operated_axes is None or {0, axis} & operated_axes or (min(operated_axes) < axis and rank != node.input(0).rank):
        return None
    return dict.fromkeys(range(len(node.inputs)) if node.op == "Concat" else [0], InputAxis(axis))


def get_packed_target(result: Value, axis: int) -> list[int] | None:
    """The Reshape target that produces `result` with packed rows."""
    shape = result.known_shape()
    target = dims.static([1, *shape[1:axis], -1, *shape[axis + 1 :]])
    return None if target is None or 0 in target else target


def is_compute_intensive(node: Node, operators: Mapping[str, Operator]) -> bool:
    """Whether the node multiplies each row by a matrix, so that packing its rows is profitable."""
    if operator := operators.get(node.op):
        rows = operator.rows and operator.rows(node)
        parameters = map(node.optional, rows.parameters if rows and not rows.indices else ())
        return node.op == ATTENTION or any(x is not None and costs.is_compute_intensive(x.rank) for x in parameters)
    return node.op == "MatMul" and node.input(1).constant is not None


def _get_first_normalized_axis(norm: Node) -> int:
    return int(norm.attrs["axis"]) % (norm.input(0).rank or 1)


def _get_broadcast_axes(node: Node, axis: int, ranks: Mapping[int, int]) -> InputAxes:
    input_axes = {}
    for index, broadcast_rank in ranks.items():
        if value := node.optional(index):
            prepended_axes = max(broadcast_rank - len(value.known_shape()), 0)
            shape = (1,) * prepended_axes + value.known_shape()
            if shape[0] != 1 or shape[axis] != 1:
                input_axes[index] = InputAxis(axis, prepended_axes)
    return input_axes


def _get_reshape_axes(node: Node, axis: int) -> InputAxes | None:
    source, result = node.input(0).known_shape(), node.output.known_shape()
    if source[:1] == result[:1] and get_packed_target(node.output, axis):
        for index in range(1, len(source)):
            if source[index] == result[axis] and dims.multiply_dims(source[1:index]) == dims.multiply_dims(
                result[1:axis]
            ):
                return {0: InputAxis(index)}
    return None


def _get_operated_axes(node: Node) -> set[int] | None:
    axes = None
    if node.op in ("Softmax", "LogSoftmax", "Concat", "Split", "LpNormalization", "ArgMax", "ArgMin", "Gather"):
        axes = [node.attrs["axis"]]
    elif node.op in REDUCTIONS and node.optional(1):
        axes = node.input(1).ints
    elif node.op == "Slice" and node.optional(3):
        axes = node.input(3).ints
    rank = node.input(0).rank if axes else None
    return {axis % rank for axis in axes} if axes and rank else None
