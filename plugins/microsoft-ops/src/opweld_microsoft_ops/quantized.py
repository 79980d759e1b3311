"""Quantized operators  ->  MatMulInteger with scales, or a float operator between dequantize and quantize"""

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from opweld import Builder, Node, Value
from opweld_microsoft_ops.mapping import (
    Definition,
    add_optional,
    declare_operator,
    dequantize_accumulators,
    get_standard_attributes,
    import_as_standard,
)


def _import_dynamic_matmul(op: Builder, node: Node) -> Value:
    a, scale, zero_point = op.node("DynamicQuantizeLinear", [node.input(0)], outputs=3).outputs
    sums = op.MatMulInteger(a, node.input(1), zero_point, node.optional(3))
    return add_optional(op, dequantize_accumulators(op, sums, scale, node.input(2)), node.optional(4))


def _import_matmul_to_float(op: Builder, node: Node) -> Value:
    sums = op.MatMulInteger(node.input(0), node.input(1), node.optional(4), node.optional(5))
    return add_optional(op, dequantize_accumulators(op, sums, node.input(2), node.input(3)), node.optional(6))


def _import_qgemm(op: Builder, node: Node) -> Value:
    a, b = (
        op.Transpose(node.input(index), perm=[1, 0]) if node.attrs.get(name) else node.input(index)
        for index, name in ((0, "transA"), (3, "transB"))
    )
    sums = add_optional(op, op.MatMulInteger(a, b, node.optional(2), node.optional(5)), node.optional(6))
    float_output = dequantize_accumulators(op, sums, node.input(1), op.Mul(node.input(4), node.attrs.get("alpha", 1.0)))
    return op.QuantizeLinear(float_output, node.input(7), node.optional(8)) if node.optional(7) else float_output


def _apply_in_layout(op: Builder, node: Node, name: str, inputs: Sequence[Value | None]) -> Value:
    """ONNX's operator `name`, between two transposes if the node is channels-last."""
    (x, *rest), attrs = inputs, get_standard_attributes(node, name)
    if x is None or not node.attrs.get("channels_last", node.op.endswith("NhwcMaxPool")):
        return op.node(name, inputs, attrs).output
    last_axis = len(x.known_shape()) - 1
    result = op.node(name, [op.Transpose(x, perm=[0, last_axis, *range(1, last_axis)]), *rest], attrs).output
    return op.Transpose(result, perm=[0, *range(2, last_axis + 1), 1])


def _has_different_tie_rounding(name: str, scale: Value, zero_point: Value) -> bool:
    """ONNX Runtime adds the zero point before it rounds to even, so an odd one changes the result of a tie.

    Averages have exact ties with any scale, and Add and Mul with a scale that is a power of two.
    """
    if zero_point.scalar is not None and zero_point.scalar % 2 == 0:
        return False
    may_be_exact = scale.scalar is None or math.frexp(scale.scalar)[0] == 0.5
    return name == "AveragePool" or (name in ("Add", "Mul") and may_be_exact)


def _import_matmul_int16(op: Builder, node: Node) -> Value:
    return op.MatMul(*(op.Cast(node.input(index), to=TensorProto.INT32) for index in (0, 1)))


def _define_qlinear(name: str) -> Definition:
    """The inputs are triples of a tensor, its scale and its zero point, with the result's pair after or before them."""

    def import_qlinear(op: Builder, node: Node) -> Value:
        inputs, attrs = [*node.inputs], node.attrs
        condition = [inputs.pop(0)] if name == "Where" else []
        if name == "Concat":
            output_parameters, inputs = inputs[:2], inputs[2:]
        else:
            count = (len(inputs) - 1) // 3 * 3
            output_parameters, inputs = inputs[count:], inputs[:count]
        float_inputs = [op.DequantizeLinear(*inputs[index : index + 3]) for index in range(0, len(inputs), 3)]
        if name == "Softmax" and attrs.get("opset", 13) < 13:  # before opset 13, Softmax flattens from `axis`
            rows = op.Softmax(op.Flatten(float_inputs[0], axis=attrs.get("axis", -1)))
            float_output = op.Reshape(rows, op.Shape(float_inputs[0]), allowzero=1)
        else:
            float_output = _apply_in_layout(op, node, name, [*condition, *float_inputs])
        zero_point = output_parameters[1] if output_parameters[1:] else np.zeros((), node.input(len(condition)).dtype)
        scale = output_parameters[0]
        if scale and isinstance(zero_point, Value) and _has_different_tie_rounding(name, scale, zero_point):
            shifted = op.Add(op.Div(float_output, scale), op.Cast(zero_point, to=TensorProto.FLOAT))
            return op.QuantizeLinear(shifted, 1.0, np.zeros((), zero_point.dtype))
        return op.QuantizeLinear(float_output, scale, zero_point)

    return import_qlinear


QLINEAR_OPERATORS = (
    "Add",
    "Mul",
    "Sigmoid",
    "LeakyRelu",
    "Softmax",
    "AveragePool",
    "GlobalAveragePool",
    "Concat",
    "Where",
)
OPERATORS = [
    declare_operator("DynamicQuantizeMatMul", _import_dynamic_matmul),
    declare_operator("MatMulIntegerToFloat", _import_matmul_to_float),
    declare_operator("MatMulInteger16", _import_matmul_int16),
    declare_operator("QGemm", _import_qgemm),
    declare_operator("QLinearConv", lambda op, node: _apply_in_layout(op, node, "QLinearConv", node.inputs)),
    declare_operator("NhwcMaxPool", lambda op, node: _apply_in_layout(op, node, "MaxPool", node.inputs)),
    declare_operator("QuantizeLinear", import_as_standard),
    declare_operator("DequantizeLinear", import_as_standard),
    *(declare_operator(f"QLinear{name}", _define_qlinear(name)) for name in QLINEAR_OPERATORS),
]
