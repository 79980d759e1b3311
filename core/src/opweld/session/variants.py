"""The assumptions under which a program is compiled, and the checks of a request against them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opweld.ir.assumptions import Assumptions
from opweld.ir.stored_assumptions import export_assumptions, restore_assumptions
from opweld.session.signature import Signature


class Variant(NamedTuple):
    """The assumptions under which a program is compiled."""

    overridden: frozenset[str] = frozenset()  # all other initializers are constants
    named_dims_match: bool = True  # input dimensions that share a name are equal
    nonzero_sizes: bool = True  # no empty input breaks what shapes assume

    @classmethod
    def of(cls, signature: Signature, feeds: Mapping[str, Any], named_dims_match: bool) -> Variant:
        return cls(frozenset(feeds.keys() - signature.inputs.keys()), named_dims_match)


DEFAULT_VARIANT = Variant()


class UnusedInputs:
    """The inputs whose shapes cannot break an assumption, because the request's If branch does not read them.

    A merged decoder's first step passes placeholders for the cache, which only the other branch reads.
    """

    def __init__(self, branches: Sequence[tuple[int, bool, Sequence[int]]]) -> None:
        """Each branch has the index of its condition among the inputs, that input's value, and the unused indices."""
        self.branches = branches

    def get_indices(self, inputs: Sequence[Any]) -> set[int]:
        indices: set[int] = set()
        for condition_index, selected, unused in self.branches:
            if np.size(condition := inputs[condition_index]) == 1 and bool(condition) == selected:
                indices.update(unused)
        return indices


class SizeCheck:
    """Detects an empty input that violates the compiled program's shape assumptions."""

    def __init__(
        self, assumptions: Assumptions, inputs: Sequence[tuple[str, list[str]]], nonempty_axes: set[tuple[str, int]]
    ) -> None:
        """`inputs` has each input's name and dimensions. `nonempty_axes` are those that an optimized file assumes."""
        self._assumptions, self._inputs, self._stored = assumptions, inputs, nonempty_axes

    def __bool__(self) -> bool:
        return bool(self._assumptions or self._stored)

    def export_state(self) -> Any:
        return export_assumptions(self._assumptions), self._inputs, list(self._stored)

    @classmethod
    def restore(cls, state: Any) -> SizeCheck:
        assumptions, rename_symbol = restore_assumptions(state[0])
        inputs = [(name, [*map(rename_symbol, shape)]) for name, shape in state[1]]
        return cls(assumptions, inputs, {(name, axis) for name, axis in state[2]})

    def is_satisfied(self, inputs: Sequence[Any], unused_indices: Collection[int] = ()) -> bool:
        empty = {
            (name, axis): dim
            for index, ((name, shape), array) in enumerate(zip(self._inputs, inputs, strict=True))
            if shape and not array.size and index not in unused_indices
            for axis, dim in enumerate(shape)
            if not array.shape[axis]
        }
        return not empty or (self._stored.isdisjoint(empty) and self._assumptions.is_satisfied({*empty.values()}))
