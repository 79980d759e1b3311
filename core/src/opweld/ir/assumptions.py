"""The assumptions that symbolic shapes make about empty inputs.

A 0 in a Reshape target copies the input's dimension. Shape inference assumes that a computed target is nonzero, which
attention fusion requires. Each such target is recorded, and a request that makes one 0 causes a recompilation.
"""

from collections.abc import Collection

from opweld.ir import dims
from opweld.ir.graph import Node


class Assumptions:
    def __init__(self) -> None:
        self._zero_copy_dims: set[tuple[dims.Dim, dims.Dim]] = (
            set()
        )  # a computed size, and the size that a 0 would copy

    def __bool__(self) -> bool:
        return bool(self._zero_copy_dims)

    def record_reshape(self, reshape: Node) -> None:
        source, target = (reshape.optional(index) for index in (0, 1))
        if source and target and target.items and not reshape.attrs["allowzero"]:
            for axis in dims.find_zero_copy_axes(source.shape, target.items):
                if not dims.can_be_zero(target.items[axis]):
                    self._zero_copy_dims.add((target.items[axis], source.shape[axis] if source.shape else 1))

    def is_satisfied(self, empty: Collection[str]) -> bool:
        """Whether the assumptions hold in a request in which the dimensions named in `empty` are 0."""
        return not any(
            dims.can_be_zero(size, empty) and not _is_zero(copied, empty) for size, copied in self._zero_copy_dims
        )


def _is_zero(dim: dims.Dim, empty: Collection[str]) -> bool:
    return all(any(name in empty for name in names) for names, n in dims.get_terms(dim) if n)
