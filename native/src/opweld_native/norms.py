"""Recipes for LayerNorm, or without `centers` RMSNorm, of a sum."""

from collections.abc import Sequence

from opweld import Recipe, Value
from opweld_native.recipes import require_float32


def add_norm(
    a: Value, b: Value, scale: Value, bias: Value | None, *, axis: int, epsilon: float, centers: bool
) -> Recipe:
    """The norm of `a + b` over the axes from `axis` on. A second output, if the node has one, is the sum."""
    require_float32(a, b, scale, bias)
    return Recipe("normalization", {"axis": axis, "epsilon": epsilon, "centers": centers}, [a, scale, bias, b])


def embedding_norm(
    lookups: Sequence[tuple[Value, Value]],
    addend: Value | None,
    scale: Value,
    bias: Value | None,
    *,
    epsilon: float,
    centers: bool,
) -> Recipe:
    """The norm, over the last axis, of an addend plus the rows that each pair of a table and its indices gives."""
    require_float32(scale, bias, addend, *(table for table, _ in lookups))
    inputs = [scale, bias, addend, *(value for pair in lookups for value in pair)]
    return Recipe("embedding_normalization", {"epsilon": epsilon, "centers": centers}, inputs)
