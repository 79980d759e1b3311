"""The operators of object detectors."""

import opweld_native as native
from opweld import Kernel, Node, Recipe, kernel, require
from opweld_native.patches import deformable_convolution


@kernel("RoiAlign", dtypes=["float32"])
def roi_align(node: Node) -> Recipe:
    require(node.attrs["mode"] in ("avg", "max"), f"mode must be avg or max; got {node.attrs['mode']!r}")
    return native.standard(node)


@kernel("GridSample", dtypes=["float32"])
def grid_sample(node: Node) -> Recipe:
    native.require_float32(*node.inputs)
    ranks = node.input(0).rank, node.input(1).rank
    require(set(ranks) <= {4, 5, None}, f"X and grid must have rank 4 or 5; got {ranks}")
    return native.standard(node)


KERNELS = [
    roi_align,
    grid_sample,
    Kernel("deformable_convolution", ("DeformConv",), deformable_convolution, ("float32",)),
    native.standard_kernel(["NonMaxSuppression"], ["float32"]),
]
