"""Row selectors. Each builds the nodes that compute one set of live rows for each request."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Protocol

import onnx

from opweld import Builder, Node, Value, dims, post_ops
from opweld_live_rows.row_axes import ATTENTION_TOKEN_AXIS, RESHAPES
from opweld_native.attention import MASK_TENSOR_NAMES

Grid = tuple[dims.Dim, dims.Dim]  # batch and tokens

MASKED_THRESHOLD = -1000.0  # exporters mask with -10000 or less


class RowSelector(Hashable, Protocol):
    @property
    def sources(self) -> list[Value]: ...

    def build_rows(self, op: Builder, sizes: Value) -> Value:
        """Returns a bool tensor of shape `sizes`, which is [batch, tokens]."""


@dataclass(frozen=True)
class AttendedKeys:
    """The keys with nonzero softmax weight for some query, or with `floor`, the keys whose mask exceeds it.

    Left padding and padding outside a window produce fully masked queries, which attend to all keys equally.
    With `skips_fully_masked`, such a query counts only if it is live itself, which `UniteRows` determines.
    With `queries`, only the rows of those selectors count as queries.
    """

    masks: tuple[Value | None, ...]
    fill: float | None
    dropped: float | None
    margin: float | None = None
    floor: float | None = None
    skips_fully_masked: bool = False
    fully_masked_gives_nan: bool = False
    queries: frozenset[RowSelector] | None = None

    @classmethod
    def from_node(cls, attention: Node) -> AttendedKeys:
        masks, attrs = tuple(map(attention.optional, MASK_TENSOR_NAMES)), attention.attrs
        keys = cls(masks, attrs.get("fill"), attrs.get("dropped"))
        queries, key_count = (attention.input(name).known_shape()[ATTENTION_TOKEN_AXIS] for name in "qk")
        if queries == key_count and any(x.known_shape()[-2:-1] == (queries,) for x in keys.sources):
            return replace(keys, skips_fully_masked=True, fully_masked_gives_nan=not attrs.get("zero_rows"))
        return keys

    def to_unmasked(self) -> AttendedKeys:
        masks = tuple(None if name == "bias" else x for name, x in zip(MASK_TENSOR_NAMES, self.masks, strict=True))
        return AttendedKeys(masks, self.fill, self.dropped, floor=MASKED_THRESHOLD)

    @property
    def sources(self) -> list[Value]:
        return [value for value in self.masks if value]

    def build_rows(self, op: Builder, sizes: Value, queries: Value | None = None) -> Value:
        """With `skips_fully_masked`, the producer's second output marks the fully masked queries."""
        attributes = {"fill": self.fill, "dropped": self.dropped, "margin": self.margin, "floor": self.floor}
        if self.skips_fully_masked:
            attributes |= {"blind": MASKED_THRESHOLD, "blind_gives_nan": self.fully_masked_gives_nan}
        return op.node("VisibleKeys", [sizes, *self.masks, queries], attributes, 1 + self.skips_fully_masked).output


@dataclass(frozen=True)
class GatheredRows:
    """The rows that a Gather or Slice reads, found by applying it to the row indices."""

    consumer: Node

    @property
    def sources(self) -> list[Value]:
        return self.consumer.operands[1:]

    def build_rows(self, op: Builder, sizes: Value) -> Value:
        consumer = self.consumer
        row_indices = op.Reshape(op.Range(0, op.Mul(op.Gather(sizes, 0), op.Gather(sizes, 1)), 1), sizes, allowzero=1)
        if consumer.op == "Gather":
            selected = (
                consumer.input(1) if consumer.attrs["axis"] == 0 else op.Gather(row_indices, consumer.input(1), axis=1)
            )
        elif consumer.op == "Slice":
            selected = op.Slice(row_indices, consumer.input(1), consumer.input(2), [1], consumer.optional(4))
        elif consumer.op == "GatherElements":
            expanded = op.Expand(
                op.Unsqueeze(row_indices, [2]), op.Concat([1, 1], op.Shape(consumer.input(1), start=2), axis=0)
            )
            selected = op.GatherElements(expanded, consumer.input(1), axis=1)
        else:
            selected = op.like(consumer, [row_indices, consumer.input(1)]).output
        return op.MarkRows(selected, sizes)


def match_row_gather(node: Node) -> tuple[int, list[GatheredRows]] | None:
    """The axis along which `node` gathers rows of its first input and their selectors, or None."""
    shape = node.input(0).shape if node.inputs and node.inputs[0] else None
    if shape is None or len(shape) < 2:
        return None
    axis = 0
    if node.op == "Gather" or (node.op == "GatherElements" and len(shape) == 3 and node.attrs["axis"] % 3 == 1):
        axis = node.attrs["axis"] % len(shape)
    elif node.op == "Slice" and node.optional(3) and len(axes := node.input(3).ints or []) == 1:
        axis = axes[0] % len(shape)
    elif node.op == "GatherND" and node.input(1).shape:
        axis = int(node.input(1).known_shape()[-1] + node.attrs["batch_dims"] == 2)
    elif node.op in RESHAPES and node.output.shape == (shape[0] * shape[1], *shape[2:]) and not node.output.is_output:
        # x[arange(batch), positions], as TorchScript exports it
        consumers = node.output.users
        if all(user.op == "Gather" and user.attrs["axis"] == 0 and user.input(0) is node.output for user in consumers):
            return 1, [*map(GatheredRows, consumers)]
    return (axis, [GatheredRows(node)]) if axis else None


@dataclass(frozen=True)
class NonzeroRows:
    """The rows where `value`, which has one element per row, is nonzero (zero if `inverted`)."""

    value: Value
    batch_axis: int | None
    token_axis: int
    inverted: bool = False

    @classmethod
    def from_broadcast(cls, value: Value, result: Value, inverted: bool = False) -> tuple[int, NonzeroRows] | None:
        """Returns the token axis of `result`, to which `value` is broadcast, and the selector."""
        while (node := value.made_by("Expand", "Cast")) and (node.op == "Expand" or _is_zero_preserving(node)):
            value = node.input(0)
        if value.shape is None or result.shape is None or value.constant is not None:
            return None
        prepended_axes = len(result.shape) - len(value.shape)
        non_unit_axes = [index for index, dim in enumerate(value.shape, prepended_axes) if index > 0 and dim != 1]
        if len(non_unit_axes) != 1:
            return None
        return non_unit_axes[0], cls(value, None if prepended_axes else 0, non_unit_axes[0] - prepended_axes, inverted)

    @property
    def sources(self) -> list[Value]:
        return [self.value]

    def build_rows(self, op: Builder, sizes: Value) -> Value:
        unit_axes = [
            index for index in range(len(self.value.known_shape())) if index not in (self.batch_axis, self.token_axis)
        ]
        live = op.Cast(op.Squeeze(self.value, unit_axes) if unit_axes else self.value, to=onnx.TensorProto.BOOL)
        return op.Expand(op.Not(live) if self.inverted else live, sizes)


def _is_zero_preserving(cast: Node) -> bool:
    source = cast.input(0).dtype
    return source is not None and source.kind in "iub" and cast.output.dtype == "float32"


def get_output_factors(node: Node) -> list[Value]:
    """The values by which `node` multiplies its output in its last operation."""
    if node.op == "Mul":
        return node.operands
    epilogue = node.attrs.get("post_ops", ())
    return post_ops.operands(node)[-1:] if epilogue and epilogue[-1].kind == "mul" else []
