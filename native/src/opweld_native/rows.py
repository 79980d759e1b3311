"""Recipes on sets of rows. A set is a bool tensor `[batch, tokens]`, and a tensor packed to it has a batch of 1."""

from collections.abc import Sequence

from opweld import Recipe, Value
from opweld_native.attention import Masks
from opweld_native.recipes import require_float32


def visible_keys(
    sizes: Value,
    masks: Masks,
    queries: Value | None = None,
    *,
    margin: float | None = None,
    floor: float | None = None,
    blind: float | None = None,
    blind_gives_nan: bool = False,
) -> Recipe:
    """The keys whose mask value is within `margin` of some query's maximum, or is above `floor`.

    `sizes` holds the batch size and the number of keys. If the set `queries` is given, other queries are ignored.
    A query whose maximum is below `blind` is fully masked: it is ignored too, and is in the second output. With
    `blind_gives_nan`, a query whose maximum is -inf is not ignored.
    """
    attrs = {"margin": margin, "floor": floor, "blind": blind, "blind_gives_nan": blind_gives_nan}
    inputs = [sizes, *masks.tensors, queries]
    return Recipe("visible_keys", attrs | {"fill": masks.fill, "dropped": masks.dropped}, inputs)


def mark_rows(numbers: Value, sizes: Value) -> Recipe:
    """The set of rows at the indices `numbers` of the flattened `[batch, tokens]` grid."""
    return Recipe("mark_rows", {}, [numbers, sizes])


def unite_rows(sets: Sequence[Value], blind: Sequence[Value] = ()) -> Recipe:
    """The union of `sets`, plus each whole sequence where it intersects `blind`. All broadcast to the first set."""
    return Recipe("unite_rows", {"sets": len(sets)}, [*sets, *blind])


def exceeds(values: Sequence[Value], bound: float) -> Recipe:
    """One bool: whether any element is NaN, or larger in magnitude than `bound`."""
    require_float32(*values)
    return Recipe("exceeds", {"bound": bound}, values)


def move_rows(x: Value, had: Value | None, wanted: Value | None, axis: int) -> Recipe:
    """Repacks x along `axis` from the row set `had` to `wanted`. None is all rows, and added rows are zeros."""
    return Recipe("move_rows", {"axis": axis}, [x, had, wanted])
