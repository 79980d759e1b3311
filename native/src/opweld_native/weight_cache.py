"""Lets the layers of a program, and the programs of a session, share packed weights and constants."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from opweld import Array, Graph, Recipe
from opweld.ir.mapped import is_mapped
from opweld_native import _native

MAX_HASHED_MAPPED_BYTES = 1 << 16

SharedObjects = weakref.WeakValueDictionary[Hashable, Any]


class WeightCache:
    """The cache as one program's build sees it. An entry lives as long as a program retains it in `entries`."""

    def __init__(self, shared_objects: SharedObjects | None) -> None:
        """Without `shared_objects`, the entries serve this build only."""
        self.entries: dict[Hashable, Any] = {}
        self._shared_objects = shared_objects
        self._array_keys: dict[int, tuple[Array, Hashable]] = {}  # the array is retained so that its id stays unique

    def get_or_build[T](self, description: Recipe | Array, build: Callable[[], T]) -> T:
        """The kernel or constant that was built from an equal `description`, or else the result of `build`."""
        leaves: list[Array | Graph] = []
        key = self._compute_key(description, leaves)
        # A kernel without weights, or with a subgraph, may have state such as a random generator.
        if not leaves or any(isinstance(leaf, Graph) for leaf in leaves):
            return build()
        entry: T | None = (self.entries if self._shared_objects is None else self._shared_objects).get(key)
        if entry is None:
            entry = build()
            if self._shared_objects is not None:
                self._shared_objects[key] = entry
        self.entries[key] = entry
        return entry

    def _compute_key(self, item: Any, leaves: list[Array | Graph]) -> Hashable:
        if isinstance(item, int | float | str | np.generic | None):
            return repr(item)
        if isinstance(item, Recipe):
            return item.family, *((name, self._compute_key(attr, leaves)) for name, attr in item.attrs.items())
        if isinstance(item, np.ndarray):
            leaves.append(item)
            if id(item) not in self._array_keys:
                self._array_keys[id(item)] = item, (item.dtype, item.shape, self._identify_contents(item))
            return self._array_keys[id(item)][1]
        if isinstance(item, Sequence):
            return tuple(self._compute_key(part, leaves) for part in item)
        if isinstance(item, Graph):
            leaves.append(item)
        return object()

    def _identify_contents(self, array: Array) -> Hashable:
        """An address identifies an array during one build, and for the whole session if it is in a mapped file."""
        if array.nbytes > MAX_HASHED_MAPPED_BYTES and (self._shared_objects is None or is_mapped(array)):
            return array.ctypes.data, array.strides
        if array.dtype.kind in "OT":
            return tuple(array.flat)
        axis_order = sorted(range(array.ndim), key=lambda axis: -array.strides[axis])  # avoids copying a transpose
        contents = np.ascontiguousarray(array.transpose(axis_order)).reshape(-1).view(np.uint8)
        return *axis_order, *_native.compute_checksum(contents, 1)
