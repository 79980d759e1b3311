"""Converts attention operands to the layout [batch, heads, tokens, head_size]."""

from collections.abc import Sequence

from opweld import Builder, Decline, Value, dims, require
from opweld_attention.scores import match_scale

RESHAPES = ("Reshape", "Unsqueeze", "Squeeze")


def extract_scale(op: Builder, x: Value, depth: int = 3) -> tuple[Value, float]:
    """Factors x into (tensor, scalar). The scale may precede the split into heads."""
    if match := match_scale(x):
        return match
    node = x.made_by("Transpose", "Reshape")
    if node is None or depth == 0 or len(node.input(0).users) > 1:
        return x, 1.0
    source, scale = extract_scale(op, node.input(0), depth - 1)
    if source is node.input(0):
        return x, 1.0
    result = op.like(node, [source, *node.inputs[1:]]).output
    result.shape = x.shape
    return result, scale


def swap_last_axes(op: Builder, x: Value) -> Value:
    inner = x.made_by("Transpose")
    source, perm = (inner.input(0), inner.attrs["perm"]) if inner else (x, range(len(x.known_shape())))
    perm = [*perm[:-2], perm[-1], perm[-2]]
    return source if perm == sorted(perm) else op.Transpose(source, perm=perm)


def remove_head_repeat(op: Builder, x: Value, q: Value) -> Value:
    """The keys or values before their heads were repeated for grouped-query attention."""
    merge = x.made_by("Reshape")
    expand = merge and merge.input(0).made_by("Expand")
    if expand is None or expand.input(0).rank != 5 or expand.output.rank != 5:
        return x
    batch, heads, unit_dim, *rest = expand.input(0).known_shape()
    group_size = expand.output.known_shape()[2]
    if unit_dim != 1 or dims.static([heads, group_size]) is None or q.known_shape()[1] != heads * group_size:
        return x
    if expand.output.shape != (batch, heads, group_size, *rest) or x.shape != (batch, heads * group_size, *rest):
        return x
    return _find_reshape_source(expand.input(0), (batch, heads, *rest)) or op.Squeeze(expand.input(0), [2])


def _find_reshape_source(x: Value, shape: dims.Shape) -> Value | None:
    reshape = x.made_by(*RESHAPES)
    return reshape.input(0) if reshape and reshape.input(0).shape == shape else None


class HeadLayout:
    """The division of the scores' leading axes into batch and heads, which some graphs merge into one axis."""

    def __init__(self, op: Builder, scores: Sequence[Value], q: Value) -> None:
        self._op = op
        shapes = [value.known_shape() for value in scores]
        require(
            all(2 <= len(shape) <= 4 for shape in shapes),
            f"the scores must have rank 2 to 4; got {[*map(len, shapes)]}",
        )
        merge = q.made_by("Reshape")
        if merge and merge.input(0).rank == 4 and merge.input(0).known_shape()[2:] == q.known_shape()[1:]:
            shapes.append(merge.input(0).known_shape())
        self._head_count = next((shape[1] for shape in shapes if len(shape) == 4), 1)
        self._merged_dim = next((shape[0] for shape in shapes if len(shape) == 3), None)

    def check_reshape(self, source: Value, result: Value) -> None:
        merged, split = sorted([source.known_shape(), result.known_shape()], key=len)
        regroups = len(split) == 4 and merged == (self._merged_dim, *split[2:]) and split[1] == self._head_count
        require(regroups, f"a Reshape of the scores may only merge or split batch and heads; got {merged} and {split}")

    def expand_to_4d(self, x: Value) -> Value:
        """Converts an operand or mask of rank-2 or rank-3 scores to rank 4."""
        op, shape, heads = self._op, x.known_shape(), self._head_count
        require(len(shape) <= 3, f"an operand of scores below rank 4 must have rank <= 3; got {len(shape)}")
        if len(shape) < 3:
            return op.Unsqueeze(x, list(range(4 - len(shape))))
        if heads == 1 or shape[0] == 1:
            return op.Unsqueeze(x, [1])
        batch = dims.divide_exactly(shape[0], heads)
        if batch is None or shape[0] != self._merged_dim or not isinstance(heads, int):
            raise Decline(f"an operand's first dimension must be batch * {heads} heads; got {shape[0]}")
        if source := _find_reshape_source(x, (batch, heads, *shape[1:])):
            return source
        target = op.Concat(op.Div(op.Shape(x, end=1), heads), [heads], op.Shape(x, start=1), axis=0)
        return op.Reshape(x, target, allowzero=1)

    def restore_rank(self, result: Value, rank: int) -> Value:
        """Converts the rank-4 `result` to the original `rank`."""
        op = self._op
        if rank == 4:
            return result
        if rank == 2 or self._head_count == 1:
            return op.Squeeze(result, [0, 1][rank - 2 :])
        target = op.Concat(op.Mul(op.Shape(result, end=1), self._head_count), op.Shape(result, start=2), axis=0)
        return op.Reshape(result, target, allowzero=1)
