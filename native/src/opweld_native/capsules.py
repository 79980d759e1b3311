"""Native kernels that implement `opweld_kernel.h`."""

import functools
from collections.abc import Sequence

from opweld import Node, Recipe, Value, require
from opweld_native.guards import is_capsule

FAMILY = "capsule"


def from_capsule(capsule: object, inputs: Sequence[Value | None] | None = None) -> Recipe:
    """The recipe for an `opweld_kernel` in a capsule. It reads `inputs`, by default the node's.

    A capsule that is expensive to create may be given as a function without arguments, which is called once, and
    only if this kernel is chosen.
    """
    if not callable(capsule) and not is_capsule(capsule):
        raise TypeError(f"capsule must be a PyCapsule or a function; got {capsule!r}")
    return Recipe(FAMILY, {"capsule": capsule}, inputs)


def local_response_norm(node: Node) -> Recipe:
    """The recipe for ONNX's LRN."""
    from opweld_native import _lrn  # noqa: PLC0415 (few models need it)

    require(node.attrs["size"] > 0, f"size must be positive; got {node.attrs['size']}")
    return from_capsule(
        functools.partial(_lrn.make_kernel, *(node.attrs[name] for name in ("size", "alpha", "beta", "bias")))
    )
