"""Operators that read or write by index, or select elements by their values."""

import opweld_native as native
from opweld import Node, Recipe, kernel, require
from opweld_standard_ops.reductions import ARITHMETIC_TYPES

_TYPE_AGNOSTIC_OPS = ("Compress", "Gather", "GatherElements", "GatherND", "Trilu")


@kernel("ScatterElements", "ScatterND", dtypes=native.ELEMENT_TYPES)
def scatter(node: Node) -> Recipe:
    reduction, dtype = node.attrs["reduction"], node.input(0).dtype
    require(
        reduction in ("none", "add", "mul", "min", "max"),
        f"reduction must be none, add, mul, min or max; got {reduction!r}",
    )
    require(
        reduction == "none" or dtype in ARITHMETIC_TYPES, f"a reduction requires one of {ARITHMETIC_TYPES}; got {dtype}"
    )
    return native.standard(node)


@kernel("OneHot", dtypes=native.NUMBER_TYPES)
def one_hot(node: Node) -> Recipe:
    depth, values = node.input(1), node.input(2)
    require(depth.dtype in native.NUMBER_TYPES, f"depth must be one of {native.NUMBER_TYPES}; got {depth.dtype}")
    require(values.dtype in native.ELEMENT_TYPES, f"values must be numeric; got {values.dtype}")
    return native.standard(node)


@kernel("Unique", dtypes=native.NUMBER_TYPES)
def unique(node: Node) -> Recipe:
    is_flat = "axis" not in node.attrs or (node.input(0).rank == 1 and node.attrs["axis"] in (0, -1))
    require(is_flat, f"axis requires an input of rank 1; got axis {node.attrs.get('axis')}, rank {node.input(0).rank}")
    return native.standard(node)


KERNELS = [
    *(native.standard_kernel([op], native.ELEMENT_TYPES) for op in _TYPE_AGNOSTIC_OPS),
    native.standard_kernel(["NonZero"], native.NUMBER_TYPES),
    native.standard_kernel(["TopK"], ARITHMETIC_TYPES),
    scatter,
    one_hot,
    unique,
]
