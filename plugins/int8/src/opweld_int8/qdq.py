"""MatMul or Gemm(dequantize(x), dequantize(weights), bias)  ->  QuantizedFC;  Conv of the same  ->  QuantizedConv"""

import numpy as np

from opweld import Array, Builder, Node, Value, require, rule
from opweld_int8.layers import get_window
from opweld_int8.parameters import BYTE_TYPES, is_per_tensor
from opweld_int8.weights import dequantize_constant

SCALE_TOLERANCE = 1e-6  # quantizers differ in how they round x_scale * weight_scale


def _convert_bias(bias: Value | None, sums_scale: Array | None) -> Array | None:
    """As int32 where it is quantized with the scale of the sums, and as float32 otherwise."""
    if bias is None:
        return None
    source = bias.made_by("DequantizeLinear")
    if source is None:
        return bias.known_constant("the bias").reshape(-1)
    integers, scale = (source.input(index).known_constant("the bias").reshape(-1) for index in (0, 1))
    is_symmetric = not source.optional(2) or not source.input(2).known_constant("the bias").any()
    if integers.dtype == "int32" and is_symmetric and sums_scale is not None and scale.size in (1, sums_scale.size):
        if np.allclose(scale, sums_scale, SCALE_TOLERANCE, 0):
            return integers
    return dequantize_constant(source).reshape(-1)


def _match_layer_inputs(x: Value, w: Value, bias: Value | None, channel_axis: int) -> list[Value | Array | None] | None:
    """The inputs of a quantized layer. None if the operands are not quantized activations and weights."""
    activations, weights = x.made_by("DequantizeLinear"), w.made_by("DequantizeLinear")
    if activations is None or weights is None or weights.input(0).constant is None:
        return None
    require(x.dtype == "float32", f"the input must be dequantized to float32; got {x.dtype}")
    require(
        activations.input(0).dtype in BYTE_TYPES,
        f"the input is quantized to {activations.input(0).dtype}; expected 8 bits",
    )
    input_scale = activations.input(1)
    require(is_per_tensor(input_scale), f"the input has several scales: shape {input_scale.shape}; expected one")
    scales = weights.input(1).known_constant("the weights' scale")
    if scales.size > 1:
        block_size, axis = weights.attrs["block_size"], weights.attrs["axis"]
        require(not block_size, f"the weights are quantized in blocks of {block_size}; expected block_size 0")
        require(
            axis % len(w.known_shape()) == channel_axis,
            f"the weights' scales are not along the output channels: expected axis {channel_axis}; got {axis}",
        )
    x_scale = input_scale.scalar
    sums_scale = None if x_scale is None else scales.reshape(-1) * np.float32(x_scale)
    return [*map(activations.optional, range(3)), *map(weights.optional, range(3)), _convert_bias(bias, sums_scale)]


@rule(lambda op, x, w: x @ w)
def _matmul(op: Builder, x: Value, w: Value) -> Value | None:
    inputs = _match_layer_inputs(x, w, None, 1) if w.rank == 2 else None
    return None if inputs is None else op.QuantizedFC(*inputs)


@rule(lambda op, x, w, bias: op.Gemm(x, w, bias))
def _gemm(op: Builder, node: Node, x: Value, w: Value, bias: Value | None) -> Value | None:
    inputs = _match_layer_inputs(x, w, bias, 0 if node.attrs["transB"] else 1) if w.rank == 2 else None
    if inputs is None or w.producer is None:
        return None
    alpha, beta = node.attrs["alpha"], node.attrs["beta"]
    require(alpha == 1 and (bias is None or beta == 1), f"alpha and beta must be 1; got {alpha} and {beta}")
    require(bias is None or bias.known_shape()[:-1] in ((), (1,)), f"C must be one row; got {bias and bias.shape}")
    if node.attrs["transA"]:
        inputs[0] = op.Transpose(inputs[0], perm=[1, 0])
    if node.attrs["transB"]:
        inputs[3] = w.producer.input(0).known_constant().T
    return op.QuantizedFC(*inputs)


@rule(lambda op, x, w, bias: op.Conv(x, w, bias))
def _conv(op: Builder, node: Node, x: Value, w: Value, bias: Value | None) -> Value | None:
    inputs = _match_layer_inputs(x, w, bias, 0)
    return None if inputs is None else op.QuantizedConv(*inputs, **get_window(node))


RULES = [_matmul, _gemm, _conv]
