"""The recipe for a quantized layer on oneDNN."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opweld import Array, PostOp, Recipe, Value, require, require_cpu
from opweld_native import _native
from opweld_native.quantized import Quantized
from opweld_native.recipes import require_float32, require_onednn


def quantized_fc(
    x: Quantized,
    weights: Quantized,
    bias: Value | None = None,
    *,
    post_ops: Sequence[PostOp] = (),
    operands: Sequence[Value] = (),
    result: tuple[np.float32, np.uint8 | np.int8] | None = None,
) -> Recipe:
    """An exact 8-bit matmul with constant [k, columns] weights, like `quantized.integer_layer`.

    `result` holds the scale and zero point of a quantized output.
    """
    require_onednn()
    require_cpu(_native.has_vnni(), "VNNI, without which oneDNN's int8 sums saturate", _native.instruction_set())
    require_float32(x.scale, weights.scale, *operands)
    for value in filter(None, (x.scale, x.zero)):
        shape = value.known_shape()
        is_per_row = len(shape) == x.bytes.rank and shape[-1:] == (1,)
        require(
            is_per_row or set(shape) <= {1},
            f"expected per-tensor or per-row input quantization; got a parameter of shape {shape}",
        )
    matrix = weights.bytes.known_constant("the weights' tensor")
    require(matrix.dtype in ("uint8", "int8"), f"expected uint8 or int8 weights; got {matrix.dtype}")
    require(matrix.ndim == 2 and matrix.size, f"expected non-empty weights of rank 2; got the shape {matrix.shape}")

    def broadcast_to_columns(value: Value | None, dtype: str) -> Array:
        array = np.zeros(1) if value is None else value.known_constant("a scale, zero point or bias")
        require(
            array.ndim <= 1 and array.size in (1, matrix.shape[1]),
            f"expected a scale, zero point or bias of size 1 or {matrix.shape[1]}; got the shape {array.shape}",
        )
        return np.broadcast_to(array.astype(dtype), matrix.shape[1])

    has_int32_bias = bias is not None and bias.dtype == "int32"
    attrs: dict[str, Any] = {
        "weights": matrix,
        "zeros": broadcast_to_columns(weights.zero, "int32"),
        "scales": broadcast_to_columns(weights.scale, "float32"),
        "offsets": broadcast_to_columns(bias if has_int32_bias else None, "int32"),
        "bias": broadcast_to_columns(None if has_int32_bias else bias, "float32"),
        "post_ops": post_ops,
    }
    if result:
        scale, zero = map(np.asarray, result)
        attrs |= {"quantize": Recipe("quantize", {"axis": 0, "to": zero.dtype.name}), "y_scale": scale, "y_zero": zero}
    return Recipe("onednn_quantized_fc", attrs, [*x, *operands])
