"""Reads a symbolic dimension, at run time, from values that are never packed."""

import functools
from collections.abc import Set

import numpy as np

from opweld import Context, Value, dims


class DimReader:
    def __init__(self, context: Context, packable: Set[Value]) -> None:
        self._op = context.op
        self._origins: dict[dims.Dim, tuple[Value, int]] = {}
        for value in [*context.graph.inputs, *(value for node in context.graph.nodes() for value in node.outputs)]:
            for axis, dim in enumerate(() if value in packable else value.shape or ()):
                self._origins.setdefault(dim, (value, axis))
        self.get_size = functools.cache(self._build_size)

    def can_read(self, dim: dims.Dim) -> bool:
        return self.get_size(dim) is not None

    def _build_size(self, dim: dims.Dim) -> Value | None:
        """The value of `dim` as a one-element tensor, or None if no unpacked value determines it."""
        op = self._op
        if isinstance(dim, int):
            return Value.of(np.array([dim], np.int64))
        if dim in self._origins:
            value, axis = self._origins[dim]
            return op.Shape(value, start=axis, end=axis + 1)
        if dim.covers:
            members = [self.get_size(member) for member in dim.covers]
            return op.Shape(functools.reduce(op.Expand, members, Value.of(np.asarray(False)))) if all(members) else None
        terms = [[n, *map(dims.make_symbol, names)] for names, n in dim.terms]
        if any(factor not in self._origins for _, *factors in terms for factor in factors):
            return None
        return functools.reduce(op.Add, [functools.reduce(op.Mul, map(self.get_size, term)) for term in terms])
