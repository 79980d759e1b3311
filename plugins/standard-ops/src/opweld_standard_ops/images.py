"""Operators on [batch, channels, spatial...] tensors. Convolutions and pools return channels-last outputs."""

import opweld_native as native
from opweld import Node, Priority, Recipe, kernel, require
from opweld_native import patches
from opweld_native.windows import convolution


@kernel("Conv", dtypes=["float32"])
def onednn_convolution(node: Node) -> Recipe:
    return convolution(node.input("X"), node.input("W"), node.optional("B"), node.attrs)


@kernel("ConvTranspose", dtypes=["float32"])
def transposed_convolution(node: Node) -> Recipe:
    return patches.transposed_convolution(node.input("X"), node.input("W"), node.optional("B"), node.attrs)


@kernel("MaxPool", "AveragePool", dtypes=["float32", "float64", "uint8", "int8"])
def pool(node: Node) -> Recipe:
    dtype = node.input(0).dtype
    require(node.op == "MaxPool" or dtype == "float32", f"AveragePool requires float32; got {dtype}")
    counts_overhang = node.attrs["ceil_mode"] and node.attrs.get("count_include_pad")
    dilation = max(node.attrs.get("dilations") or [1])
    require(
        not counts_overhang or dilation <= 1, f"ceil_mode with count_include_pad requires dilation 1; got {dilation}"
    )
    return native.standard(node)


@kernel("GlobalMaxPool", dtypes=["float32"])
def global_max_pool(node: Node) -> Recipe:
    return native.global_max_pool(node.input(0))


@kernel("BatchNormalization", dtypes=["float32"])
def batch_norm(node: Node) -> Recipe:
    require(
        not node.attrs["training_mode"] and len(node.outputs) == 1,
        f"expected training_mode 0 and 1 output; got {node.attrs['training_mode']} and {len(node.outputs)}",
    )
    require(len(node.input(0).known_shape()) > 1, f"X must have rank 2 or more; got {node.input(0).rank}")
    native.require_float32(*node.inputs)
    return native.standard(node)


@kernel("Resize", dtypes=native.ELEMENT_TYPES)
def resize(node: Node) -> Recipe:
    crops = node.attrs["coordinate_transformation_mode"] == "tf_crop_and_resize"
    if crops:
        native.require_float32(node.input(0), node.optional(1))
    dtype, mode = node.input(0).dtype, node.attrs["mode"]
    can_interpolate = dtype in ("float32", "int32", "uint8", "int8")
    require(can_interpolate or mode == "nearest", f"mode {mode!r} requires float32, int32, uint8 or int8; got {dtype}")
    return native.standard(node)


KERNELS = [
    resize,
    onednn_convolution,
    native.standard_kernel(["Conv"], ["float32"], priority=Priority.FALLBACK),  # for a build without oneDNN
    transposed_convolution,
    pool,
    native.standard_kernel(["MaxUnpool"], native.ELEMENT_TYPES),
    native.standard_kernel(["Col2Im"], ["float32"]),
    global_max_pool,
    batch_norm,
    native.standard_kernel(["GlobalAveragePool"], ["float32"]),
    native.standard_kernel(["InstanceNormalization", "GroupNormalization"], ["float32"]),
    native.standard_kernel(["Pad"], native.ELEMENT_TYPES),
    native.standard_kernel(["DepthToSpace", "SpaceToDepth"], native.ELEMENT_TYPES),
]
