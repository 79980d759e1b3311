"""QuantizeRows(x): uint8 values with a scale and a zero point for each row, as the inputs of a quantized layer."""

import numpy as np

from opweld import Node, Operator, Recipe, kernel
from opweld_native import quantized as quantized_recipes


def _infer_outputs(node: Node) -> None:
    shape, row_axes = node.input(0).known_shape(), node.attrs["row_axes"]
    scale_shape = (*shape[:row_axes], *[1] * (len(shape) - row_axes))
    for output, dtype in zip(node.outputs, ("uint8", "float32", "uint8"), strict=True):
        output.dtype, output.shape = np.dtype(dtype), shape if output is node.output else scale_shape


QUANTIZE_ROWS = Operator("QuantizeRows", infer=_infer_outputs, inputs=["x"], attributes=["row_axes"])


@kernel("QuantizeRows", dtypes=["float32"])
def quantize_rows(node: Node) -> Recipe:
    return quantized_recipes.quantize_rows(node.input("x"), node.attrs["row_axes"])
