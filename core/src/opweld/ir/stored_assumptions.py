"""Converts `Assumptions` to and from plain data, with what is known about the unnamed dimensions in them."""

from collections.abc import Callable, Sequence
from typing import Any

from opweld.ir import dims
from opweld.ir.assumptions import Assumptions


def export_assumptions(assumptions: Assumptions) -> Any:
    conditions: dict[str, list[Any]] = {}
    pending = [size for size, _ in assumptions._zero_copy_dims]
    while pending:
        for name in (name for names, _ in dims.get_terms(pending.pop()) for name in names if name not in conditions):
            if (others := dims._positivity_conditions.get(name)) is not None:
                conditions[name] = [*map(dims.get_terms, others)]
                pending += others
    return [[*map(dims.get_terms, pair)] for pair in assumptions._zero_copy_dims], list(conditions.items())


def restore_assumptions(state: Any) -> tuple[Assumptions, Callable[[str], str]]:
    """Also returns the renaming that keeps the stored unnamed dimensions distinct from those of this process."""
    pairs, conditions = state
    prefix = repr(dims.make_unknown())

    def rename_symbol(name: str) -> str:
        return prefix + name if name.startswith("?") else name

    def restore_dim(terms: Sequence[Any]) -> dims.Dim:
        return dims._combine_terms((tuple(map(rename_symbol, names)), coefficient) for names, coefficient in terms)

    for name, others in conditions:
        dims.mark_positive(dims.make_symbol(rename_symbol(name)), [*map(restore_dim, others)])
    assumptions = Assumptions()
    assumptions._zero_copy_dims = {(restore_dim(size), restore_dim(copied)) for size, copied in pairs}
    return assumptions, rename_symbol
