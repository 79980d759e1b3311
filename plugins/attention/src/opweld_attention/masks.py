"""Masks of [batch, 1, queries, keys]  ->  a mask of [batch, 1, 1, keys], and a start and a limit per query

Exporters broadcast a padding mask over all queries and merge a causal or window mask into it. Separating them keeps
memory linear in the length, and shows the kernel which keys it can skip.
"""

import functools
from collections.abc import Hashable

import numpy as np

from opweld import ELEMENTWISE, Builder, Context, Node, Value, dims
from opweld_attention import bounds
from opweld_attention.heads import RESHAPES
from opweld_attention.operator import Inputs

MAX_SEARCH_DEPTH = 16
DETERMINISTIC_OPS = ELEMENTWISE | {*RESHAPES, "Range", "Shape", "Pad", "Concat"}
TRUE = np.asarray(True)


def compact_masks(context: Context) -> None:
    masks = _MaskCache(context.op)
    for node in context.graph.nodes():
        if node.op == "FusedAttention" and node.attached:
            _compact_node_masks(context, masks, node)


def _compact_node_masks(context: Context, masks: _MaskCache, node: Node) -> None:
    original = operands = Inputs.of(node)
    scores, fill = operands.get_score_shape(), node.attrs.get("fill")
    add = operands.mask and operands.mask.made_by("Add")
    if add and not operands.bias and not operands.keep:
        mask, bias = sorted(add.operands, key=_has_head_axis)
        if _has_head_axis(bias) and not _has_head_axis(mask) and fill is None:
            operands = operands._replace(mask=mask, bias=bias)
    if (
        operands.mask
        and (compact := masks.unbroadcast(operands.mask))
        and _has_same_broadcast(compact, operands.mask, scores)
    ):
        operands = operands._replace(mask=None if compact.scalar == 0 else compact)
    if (
        operands.keep
        and (compact := masks.unbroadcast(operands.keep))
        and _has_same_broadcast(compact, operands.keep, scores)
    ):
        operands = operands._replace(keep=None if compact.scalar else compact)
    if operands.mask and fill is None and (band := masks.parse_band(operands.mask, scores[3])):
        operands, fill = operands._replace(mask=band.residual_mask, limit=band.limit, start=band.start), band.fill
    operands = Inputs(*operands[:3], *(term and masks.deduplicate_mask(term) for term in operands[3:]))
    if operands != original:
        context.replace(node, context.op.like(node, operands, fill=fill).outputs)


def _has_head_axis(term: Value) -> bool:
    return term.shape is None or (len(term.shape) >= 3 and term.shape[-3] != 1)


def _has_same_broadcast(compact: Value, expanded: Value, scores: dims.Shape) -> bool:
    """Whether broadcasting against `scores` restores every axis that `compact` lacks."""
    if compact.shape is None or expanded.shape is None:
        return False
    return dims.broadcast_shapes(scores, compact.shape) == dims.broadcast_shapes(scores, expanded.shape)


def _is_leading_unsqueeze(reshape: Node) -> bool:
    original, after = reshape.input(0).shape, reshape.output.known_shape()
    return original is not None and after == (1,) * (len(after) - len(original)) + original


def _is_non_negative(x: Value) -> bool:
    """Whether no element is negative."""
    if x.constant is not None:
        return bool((x.constant >= 0).all())
    if x.items is not None:
        return all(map(dims.is_nonnegative, x.items))
    if node := x.made_by("Add"):
        return all(item.made_by("Add") is None and _is_non_negative(item) for item in node.operands)
    if node := x.made_by(*RESHAPES):
        return _is_non_negative(node.input(0))
    node = bounds.find_range(x)
    return node is not None and _is_non_negative(node.input(0)) and node.input(2).scalar == 1


class _MaskCache:
    """Memoizes the mask rewrites, so that layers that shared a mask still share it."""

    def __init__(self, op: Builder) -> None:
        self._op = op
        self.unbroadcast = functools.cache(self._remove_broadcast)
        self.parse_band = functools.cache(bounds.BandParser(op, self.unbroadcast).parse_band)
        self._canonical_masks: dict[Hashable, Value] = {}

    def deduplicate_mask(self, x: Value) -> Value:
        """The first structurally equal mask. Each Attention node is lowered with its own copy."""
        return self._canonical_masks.setdefault(_get_structural_key(x), x)

    def _remove_broadcast(self, x: Value, depth: int = 0) -> Value:
        """x without the axes along which it is only repeated."""
        node = x.producer
        if node is None or depth == MAX_SEARCH_DEPTH or x.shape is None:
            return x
        if node.op == "Expand" or (node.op in RESHAPES and _is_leading_unsqueeze(node)):
            return self.unbroadcast(node.input(0), depth + 1)
        if node.op == "ConstantOfShape":
            return Value.of(np.asarray(node.attrs.get("value", np.float32(0))).reshape(()))
        if node.op == "GreaterOrEqual" and node.input(1).scalar == 0 and _is_non_negative(node.input(0)):
            return Value.of(TRUE)
        if node.op not in ELEMENTWISE:
            return x
        inputs = [item and self.unbroadcast(item, depth + 1) for item in node.inputs]
        first = inputs[0]
        if node.op == "And" and (rest := [item for item in inputs if item and not item.scalar]) != inputs:
            return rest[0] if rest else Value.of(TRUE)
        if node.op == "Where" and first and first.scalar is not None:
            return inputs[1 if first.scalar else 2] or x
        return x if inputs == [*node.inputs] else self._op.like(node, inputs).output


def _get_structural_key(x: Value, depth: int = 5) -> Hashable:
    node = x.producer
    if node is None or depth == 0 or len(x.users) > 1 or node.op not in DETERMINISTIC_OPS:
        return x if x.constant is None or x.constant.size > 8 else (x.dtype, x.shape, x.constant.tobytes())
    if x.items is not None:
        return x.dtype, x.shape, x.items
    return node.op, repr(node.attrs), *(item and _get_structural_key(item, depth - 1) for item in node.inputs)
