"""Data movement, tensor creation and shape operators."""

import opweld_native as native
from opweld import Kernel, Node, Recipe, kernel, require

_TYPE_AGNOSTIC_OPS = ("Concat", "Expand", "Shape", "Size", "Slice", "Split", "Tile", "Transpose")


@kernel("ConstantOfShape")
def constant_of_shape(node: Node) -> Recipe:
    require(
        node.output.dtype in native.ELEMENT_TYPES, f"the element type is {node.output.dtype}; expected a numeric type"
    )
    size = node.attrs["value"].size if "value" in node.attrs else 1
    require(size == 1, f"value must have 1 element; got {size}")
    return native.standard(node)


@kernel("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
def random(node: Node) -> Recipe:
    native.require_float32(node.output)
    for value in node.operands:
        require(value.dtype in native.ELEMENT_TYPES, f"the input must be numeric; got {value.dtype}")
    return native.standard(node)


KERNELS: list[Kernel] = [
    *(native.standard_kernel([op], native.ELEMENT_TYPES) for op in _TYPE_AGNOSTIC_OPS),
    native.standard_kernel(["Reshape", "Squeeze", "Unsqueeze", "Flatten"], native.ELEMENT_TYPES),
    native.standard_kernel(["Range"], ["int64", "int32", "float32", "float64"]),
    constant_of_shape,
    random,
    native.standard_kernel(["Multinomial"], ["float32", "float64", "float16", "bfloat16"]),
]
