"""Cast(MatMulInteger(x, w, x_zero, zeros)) * (x_scale * scales) + bias  ->  QuantizedFC

The layer absorbs one node at a time, so any prefix of this fuses. ConvInteger becomes a QuantizedConv in the
same way. QLinearMatMul and QLinearConv become the same layers, followed by a QuantizeLinear.
"""

import numpy as np
from onnx import TensorProto

import opweld_native as native
from opweld import Array, Builder, Context, Node, Value, dims, require, rule
from opweld_int8.layers import BIAS, LAYER_OPS, SCALES, X_SCALE, copy_layer, count_spatial_axes, get_window
from opweld_int8.parameters import is_per_tensor

ONE = np.float32(1)


@rule(lambda op, x, w, x_zero, zeros: op.MatMulInteger(x, w, x_zero, zeros))
def _matmul_integer(op: Builder, x: Value, w: Value, x_zero: Value | None, zeros: Value | None) -> Value | None:
    if w.constant is None:
        return None
    require(w.rank == 2, f"the weights must have rank 2; got {w.rank}")
    return op.QuantizedFC(x, None, x_zero, w, None, zeros)


@rule(lambda op, x, w, x_zero, zeros: op.ConvInteger(x, w, x_zero, zeros))
def _conv_integer(op: Builder, node: Node, x: Value, w: Value, x_zero: Value | None, zeros: Value | None) -> Value:
    w.known_constant("the weights' tensor")
    return op.QuantizedConv(x, None, x_zero, w, None, zeros, **get_window(node))


@rule(lambda op: op.QLinearMatMul(...))
def _qlinear_matmul(op: Builder, node: Node) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = map(node.input, range(8))
    native.require_float32(a_scale, b_scale, y_scale)
    require(
        is_per_tensor(a_scale) and is_per_tensor(y_scale),
        f"a_scale and y_scale must be per-tensor; got shapes {a_scale.shape} and {y_scale.shape}",
    )
    sums = op.Cast(op.MatMulInteger(a, b, a_zero, b_zero), to=TensorProto.FLOAT)
    if sums.shape == ():
        a_scale, b_scale = (op.Reshape(scale, []) for scale in (a_scale, b_scale))
    return op.QuantizeLinear(op.Mul(sums, op.Mul(a_scale, b_scale)), y_scale, y_zero)


@rule(lambda op: op.QLinearConv(...))
def _qlinear_conv(op: Builder, node: Node) -> Value:
    node.input(3).known_constant("the weights' tensor")
    float_output = op.QuantizedConv(*map(node.input, range(6)), node.optional(8), **get_window(node))
    return op.QuantizeLinear(float_output, node.input(6), node.input(7))


def _match_scaled_layer(layer: Value) -> Node | None:
    """The layer's node, if its output is float32 and it has no post-ops or float32 bias."""
    node = layer.producer
    assert node
    bias = node.optional(BIAS)
    has_epilogue = node.attrs.get("post_ops") or (bias and bias.dtype == "float32")
    return node if layer.dtype == "float32" and not has_epilogue else None


def _to_channel_vector(value: Value, layer: Node) -> Array | None:
    """A constant as a vector, if it broadcasts against the layer's result and varies along its channels only."""
    array = value.constant
    if array is None or not dims.fits(array.shape, layer.output.shape):
        return None
    axis = array.ndim - 1 - count_spatial_axes(layer)
    return array.reshape(-1) if array.size == (array.shape[axis] if axis >= 0 else 1) else None


@rule(lambda op: op.Cast(op(LAYER_OPS, ...).named("sums"), to=TensorProto.FLOAT))
def _cast(op: Builder, sums: Value) -> Value | None:
    assert sums.producer
    return copy_layer(op, sums.producer, {X_SCALE: ONE, SCALES: ONE}) if sums.dtype == "int32" else None


@rule(lambda op, scale: op(LAYER_OPS, ...).named("y") * scale)
def _scale(op: Builder, node: Node, y: Value, scale: Value, context: Context) -> Value | None:
    layer = _match_scaled_layer(y)
    if layer is None or not dims.fits(scale.shape, y.shape):
        return None
    x_scale, scales = layer.input(X_SCALE), layer.input(SCALES).known_constant()
    if x_scale.scalar != 1 or (scales != 1).any():  # two roundings would become one
        context.require_no_decision(node.output)
    multiply = scale.made_by("Mul")
    for factor in multiply.operands if multiply else [scale]:
        if (vector := _to_channel_vector(factor, layer)) is not None:
            scales = scales * vector
        elif is_per_tensor(factor) and x_scale.scalar == 1:
            x_scale = factor
        else:
            return None
    return copy_layer(op, layer, {X_SCALE: x_scale, SCALES: scales})


@rule(lambda op, addend: op(LAYER_OPS, ...).named("y") + addend)
def _bias(op: Builder, y: Value, addend: Value) -> Value | None:
    layer = y.producer
    assert layer
    if layer.optional(BIAS) or not (y.dtype == "int32" or _match_scaled_layer(y)):
        return None
    bias = _to_channel_vector(addend, layer)
    return None if bias is None else copy_layer(op, layer, {BIAS: bias})


RULES = [_matmul_integer, _conv_integer, _qlinear_matmul, _qlinear_conv, _cast, _scale, _bias]
