"""Parses causal, sliding-window and band masks into where(start <= key <= limit, residual_mask, fill)."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from opweld import Builder, Node, Value, dims
from opweld_attention.heads import RESHAPES

MAX_SEARCH_DEPTH = 4
MAX_OFFSET = 1 << 40  # moving a smaller constant across a comparison cannot overflow int64

Term = tuple[Value, bool]  # a condition and its required truth value


class Band(NamedTuple):
    residual_mask: Value | None
    start: Value | None
    limit: Value | None
    fill: float


class Bound(NamedTuple):
    is_limit: bool  # else it is a start
    key: Value


def find_range(x: Value) -> Node | None:
    while reshape := x.made_by(*RESHAPES):
        x = reshape.input(0)
    return x.made_by("Range") if x.dtype == "int64" else None


def _is_key_index(x: Value, key_count: dims.Dim) -> bool:
    node = find_range(x)
    if node is None or not x.shape or x.shape[-1] != key_count or any(dim != 1 for dim in x.shape[:-1]):
        return False
    return node.input(0).scalar == 0 and node.input(2).scalar == 1


def _is_per_query(x: Value) -> bool:
    return x.shape is not None and x.shape[-1:] in ((), (1,))


def _split_conjunction(condition: Value, polarity: bool, depth: int = 0) -> list[Term]:
    """Terms whose conjunction is equivalent to `condition == polarity`."""
    node = condition.producer if depth < MAX_SEARCH_DEPTH else None
    if node and node.op == ("And" if polarity else "Or"):
        return [term for operand in node.operands for term in _split_conjunction(operand, polarity, depth + 1)]
    if node and node.op == "Not":
        return _split_conjunction(node.input(0), not polarity, depth + 1)
    if node and node.op == "Equal" and node.input(1).scalar == 0 and node.input(0).made_by("Trilu"):
        return [(node.input(0), not polarity)] if depth == 0 else [(condition, polarity)]
    return [(condition, polarity)]


class BandParser:
    """`unbroadcast(x)` returns x without the axes along which it is only repeated."""

    def __init__(self, op: Builder, unbroadcast: Callable[[Value], Value]) -> None:
        self._op, self._unbroadcast = op, unbroadcast

    def parse_band(self, mask: Value, key_count: dims.Dim) -> Band | None:
        op, bounds = self._op, list[Bound]()
        residual_mask: Value | None = mask
        fill = None
        for _ in range(MAX_SEARCH_DEPTH):  # a window mask is often applied on top of a causal mask
            parsed = residual_mask and self._parse_mask_node(residual_mask, key_count)
            if not parsed or fill not in (None, parsed[2]):
                break
            residual_mask, fill, bounds = parsed[0], parsed[2], bounds + parsed[1]
        if fill is None:
            return None
        starts, limits = ([bound.key for bound in bounds if bound.is_limit == side] for side in (False, True))
        start = functools.reduce(op.Max, starts) if starts else None
        return Band(residual_mask, start, functools.reduce(op.Min, limits) if limits else None, fill)

    def _parse_mask_node(self, mask: Value, key_count: dims.Dim) -> tuple[Value | None, list[Bound], float] | None:
        """(residual_mask, bounds, fill) for the producer of `mask`."""
        op = self._op
        if (trilu := mask.made_by("Trilu")) and (fill := self._unbroadcast(trilu.input(0)).scalar) is not None:
            bounds = self._parse_trilu(trilu, False, key_count)
            return (None, bounds, fill) if bounds else None
        where = mask.made_by("Where")
        for polarity in (True, False) if where else ():
            assert where
            residual_mask, fill = where.input(2 - polarity), where.input(1 + polarity).scalar
            if fill is None:
                continue
            bounds_by_term = {
                term: self._parse_condition(*term, key_count) for term in _split_conjunction(where.input(0), polarity)
            }
            if bounds := [bound for term_bounds in bounds_by_term.values() for bound in term_bounds]:
                if residual_terms := [
                    x if expected else op.Not(x)
                    for (x, expected), term_bounds in bounds_by_term.items()
                    if not term_bounds
                ]:
                    residual_mask = op.Where(functools.reduce(op.And, residual_terms), residual_mask, float(fill))
                return (None if residual_mask.scalar == 0 else residual_mask), bounds, fill
        return None

    def _parse_condition(self, condition: Value, polarity: bool, key_count: dims.Dim) -> list[Bound]:
        """Key bounds equivalent to `condition == polarity`, or an empty list if there are none."""
        op, node = self._op, condition.producer
        while node and node.op == "Cast" and node.input(0).made_by("Trilu"):
            node = node.input(0).producer
        if node and node.op == "Trilu":
            return self._parse_trilu(node, polarity, key_count) if self._unbroadcast(node.input(0)).scalar == 1 else []
        if node is None or node.op not in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
            return []
        low, high = node.operands if node.op.startswith("Less") == polarity else node.operands[::-1]
        gap = int(node.op.endswith("Equal") != polarity)  # low + gap <= high
        if _is_key_index(low, key_count) and _is_per_query(high):
            return [Bound(True, op.Sub(high, gap) if gap else high)]
        if _is_key_index(high, key_count) and _is_per_query(low):
            return [Bound(False, op.Add(low, gap) if gap else low)]
        if isinstance(high.scalar, int) and abs(high.scalar) < MAX_OFFSET:
            absolute = low.made_by("Abs")
            return self._parse_distance(
                absolute.input(0) if absolute else low, high.scalar - gap, [1, -1] if absolute else [1], key_count
            )
        if isinstance(low.scalar, int) and abs(low.scalar) < MAX_OFFSET:
            return self._parse_distance(high, -low.scalar - gap, [-1], key_count)
        return []

    def _parse_distance(
        self, difference: Value, max_distance: int, signs: list[int], key_count: dims.Dim
    ) -> list[Bound]:
        """Bounds for `sign * difference <= max_distance`, where `difference` is between key and query positions."""
        sub = difference.made_by("Sub")
        for key_sign, (key, position) in ((1, sub.operands), (-1, sub.operands[::-1])) if sub else ():
            if _is_key_index(key, key_count) and _is_per_query(position):
                return [
                    Bound(sign == key_sign, self._op.Add(position, max_distance * sign * key_sign)) for sign in signs
                ]
        return []

    def _parse_trilu(self, trilu: Node, inside: bool, key_count: dims.Dim) -> list[Bound]:
        """Bounds for the keys inside the triangle that `trilu` retains, or outside it if not `inside`."""
        op, shape, source = self._op, trilu.output.shape, trilu.input(0).made_by("Expand", "ConstantOfShape")
        if source is None or shape is None or shape[-1] != key_count or any(dim != 1 for dim in shape[:-2]):
            return []
        sizes = source.operands[-1]
        if sizes.items is None or sizes.items[-2:] != shape[-2:]:
            return []
        upper = bool(trilu.attrs["upper"])
        rows = op.Unsqueeze(op.Range(0, op.Gather(sizes, -2), 1), [1])
        return [Bound(upper != inside, op.Add(rows, op.Sub(trilu.optional(1) or 0, 0 if inside else 2 * upper - 1)))]
