"""QuantizedFC, QuantizedConv(x, x_scale, x_zero, weights, scales, zeros, bias, residual, *operands)

sums = matmul_or_conv(x - x_zero, weights - zeros) + int32 bias the result, without x_scale
real = post_ops(sums * (x_scale * scales) + a float32 bias)         the result, without y_scale
y    = quantize(real, y_scale, y_zero)                              the result, without a residual
sum  = quantize(dequantize(y) + dequantize(residual), sum_scale, sum_zero)
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

from opweld import Builder, Node, Operator, Recipe, Rows, Value, kernel, post_ops, require
from opweld_int8.parameters import BYTE_TYPES, Affine, is_per_tensor
from opweld_native.quantized import Quantized, Requantization, integer_layer
from opweld_native.windows import WINDOW_ATTRIBUTES, window_of

LAYER_OPS = ("QuantizedFC", "QuantizedConv")
INPUTS = X, X_SCALE, X_ZERO, WEIGHTS, SCALES, ZEROS, BIAS, RESIDUAL = range(8)


def get_window(conv: Node) -> dict[str, Any]:
    return window_of(conv.attrs)


def copy_layer(op: Builder, layer: Node, inputs: Mapping[int, Any], **attrs: Any) -> Value:
    """A copy of `layer` with `inputs` replaced by index, and `attrs` updated."""
    new_inputs = [inputs.get(index, layer.optional(index)) for index in INPUTS]
    return op.like(layer, [*new_inputs, *post_ops.operands(layer)], **attrs).output


def count_spatial_axes(layer: Node) -> int:
    """The number of output axes after the channel axis."""
    return len(layer.input(WEIGHTS).known_shape()) - 2


def _decompose_layer(op: Builder, node: Node) -> Value:
    def reshape_per_channel(index: int) -> Value:
        value = node.input(index)
        return Value.of(value.known_constant().reshape(-1, *[1] * count_spatial_axes(node)))

    operands = [node.optional(index) for index in (X, WEIGHTS, X_ZERO, ZEROS)]
    if operands[3] and (zeros := operands[3].constant) is not None and zeros.size and np.ptp(zeros) == 0:
        operands[3] = Value.of(np.asarray(zeros.flat[0]))  # ONNX Runtime's ConvInteger takes only one
    y = op.MatMulInteger(*operands) if node.op == "QuantizedFC" else op.ConvInteger(*operands, **get_window(node))
    bias = node.optional(BIAS)
    if bias and bias.dtype == "int32":
        y = op.Add(y, reshape_per_channel(BIAS))
    if not node.optional(X_SCALE):
        return y
    y = op.Mul(op.Cast(y, to=TensorProto.FLOAT), op.Mul(node.input(X_SCALE), reshape_per_channel(SCALES)))
    if bias and bias.dtype != "int32":
        y = op.Add(y, reshape_per_channel(BIAS))
    y = post_ops.spell_out(op, y, node)
    if "y_scale" not in node.attrs:
        return y

    def get_scale_and_zero(name: str) -> tuple[np.generic, np.generic]:
        signed = node.attrs.get(f"{name}_signed", False)
        return Affine(node.attrs[f"{name}_scale"], node.attrs[f"{name}_zero"], signed).to_scalars()

    y = op.QuantizeLinear(y, *get_scale_and_zero("y"))
    if not node.optional(RESIDUAL):
        return y
    addend = op.DequantizeLinear(node.input(RESIDUAL), *get_scale_and_zero("residual"))
    return op.QuantizeLinear(
        op.Add(op.DequantizeLinear(y, *get_scale_and_zero("y")), addend), *get_scale_and_zero("sum")
    )


def _infer_output_dtype(node: Node) -> np.dtype[Any]:
    if "y_scale" in node.attrs:
        return np.dtype(np.int8 if node.attrs["y_signed"] and not node.optional(RESIDUAL) else np.uint8)
    return np.dtype(np.float32 if node.optional(X_SCALE) else np.int32)


def _infer_fc(node: Node) -> None:
    shape = node.input(X).shape
    node.output.dtype = _infer_output_dtype(node)
    node.output.shape = shape and (*shape[:-1], node.input(WEIGHTS).known_shape()[1])


def _infer_conv(node: Node) -> None:
    placeholders = [Value("", np.dtype(np.float32), node.input(index).shape) for index in (X, WEIGHTS)]
    node.output.dtype = _infer_output_dtype(node)
    node.output.shape = Builder({}).Conv(*placeholders, **get_window(node)).shape


def _get_fc_rows(node: Node) -> Rows | None:
    rank = node.output.rank
    return Rows(rank - 1, parameters=(WEIGHTS, SCALES, ZEROS, BIAS)) if rank else None


_INPUTS = ["x", "x_scale?", "x_zero?", "weights", "scales?", "zeros?", "bias?", "residual?"]
_REQUANTIZATION_ATTRIBUTES = [name for name in Requantization._fields if name != "residual"]
_ATTRIBUTES = [f"{name}?" for name in (*_REQUANTIZATION_ATTRIBUTES, "post_ops")]
_WINDOW = [f"{name}?" for name in WINDOW_ATTRIBUTES]

QUANTIZED_FC = Operator(
    "QuantizedFC", _decompose_layer, _infer_fc, _get_fc_rows, inputs=_INPUTS, attributes=_ATTRIBUTES
)
QUANTIZED_CONV = Operator(
    "QuantizedConv", _decompose_layer, _infer_conv, inputs=_INPUTS, attributes=_ATTRIBUTES + _WINDOW
)


def _make_recipe(node: Node) -> Recipe:
    requantization = {name: node.attrs[name] for name in _REQUANTIZATION_ATTRIBUTES if name in node.attrs}
    return integer_layer(
        Quantized(node.input(X), node.optional(X_SCALE), node.optional(X_ZERO)),
        Quantized(node.input(WEIGHTS), node.optional(SCALES), node.optional(ZEROS)),
        node.optional(BIAS),
        window=node.attrs if node.op == "QuantizedConv" else None,
        post_ops=node.attrs.get("post_ops", ()),
        operands=post_ops.operands(node),
        result=Requantization(residual=node.optional(RESIDUAL), **requantization) if requantization else None,
    )


def _check_input_quantization(node: Node, row_axes: int) -> None:
    for value in map(node.optional, (X_SCALE, X_ZERO)):
        is_per_row = value and value.rank == node.input(X).rank and set(value.known_shape()[row_axes:]) == {1}
        require(
            is_per_tensor(value) or is_per_row,
            f"x_scale and x_zero must be per-tensor or per-row; got shape {value and value.shape}",
        )


@kernel("QuantizedFC", dtypes=BYTE_TYPES)
def quantized_fc(node: Node) -> Recipe:
    _check_input_quantization(node, -1)
    return _make_recipe(node)


@kernel("QuantizedConv", dtypes=BYTE_TYPES)
def quantized_convolution(node: Node) -> Recipe:
    _check_input_quantization(node, 1)
    return _make_recipe(node)
