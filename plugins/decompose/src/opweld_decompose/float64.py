"""Gemm, softmax, a norm or an activation in float64  ->  MatMul, sums and element-wise functions

Only those have native kernels in float64. A LayerNorm that outputs its statistics is decomposed in float32 too.
"""

import functools
import math

import numpy as np
from onnx import TensorProto

from opweld import Builder, Node, Value, require
from opweld_decompose.formulas import Formula, compute_mean_square, make_rule, subtract_mean

FLOAT64_MAX = float(np.finfo(np.float64).max)


def _scale_by(op: Builder, x: Value, multiplier: float) -> Value:
    return x if multiplier == 1 else op.Mul(x, multiplier)


def _decompose_gemm(op: Builder, node: Node, _: Value) -> Value:
    def get_matrix(name: str) -> Value:
        operand = node.input(name)
        require(operand.rank == 2, f"{name} must have rank 2; got {operand.rank}")
        if not node.attrs[f"trans{name}"]:
            return operand
        return op.Transpose(operand, perm=[1, 0]) if operand.constant is None else Value.of(operand.constant.T)

    product, addend = (
        _scale_by(op, op.MatMul(get_matrix("A"), get_matrix("B")), node.attrs["alpha"]),
        node.optional("C"),
    )
    return op.Add(product, _scale_by(op, addend, node.attrs["beta"])) if addend and node.attrs["beta"] else product


def _decompose_softmax(op: Builder, node: Node, x: Value) -> Value:
    axes = [node.attrs["axis"]]
    shifted = op.Sub(x, op.ReduceMax(x, axes))
    exponentials = op.Exp(shifted)
    if node.op == "Softmax":
        return op.Div(exponentials, op.ReduceSum(exponentials, axes))
    # Compensated sum: adding the maximum's exp(0) = 1 would otherwise round a small log-probability to 0.
    is_max = op.Cast(op.Equal(shifted, 0.0), to=TensorProto.DOUBLE)
    max_count, remainder = op.ReduceSum(is_max, axes), op.ReduceSum(op.Sub(exponentials, is_max), axes)
    total = op.Add(max_count, remainder)
    return op.Sub(shifted, op.Add(op.Log(total), op.Div(op.Sub(remainder, op.Sub(total, max_count)), total)))


def _decompose_layer_norm(op: Builder, node: Node, x: Value) -> list[Value] | None:
    if x.dtype == "float32" and len(node.outputs) == 1:
        return None
    stash_type = node.attrs["stash_type"]
    require(stash_type == TensorProto.FLOAT or len(node.outputs) == 1, f"stash_type must be 1; got {stash_type}")
    require(node.input(1).dtype == x.dtype, f"the scale must be {x.dtype}; got {node.input(1).dtype}")
    axis = node.attrs["axis"]
    axes = list(range(axis, 0 if axis < 0 else len(x.known_shape())))
    x, mean = subtract_mean(op, x, axes) if node.op == "LayerNormalization" else (x, x)
    multiplier = op.Reciprocal(op.Sqrt(op.Add(compute_mean_square(op, x, axes), node.attrs["epsilon"])))
    y, bias = op.Mul(op.Mul(x, multiplier), node.input(1)), node.optional(2)
    return [op.Add(y, bias) if bias else y, *(op.Cast(item, to=TensorProto.FLOAT) for item in (mean, multiplier))]


def _decompose_batch_norm(op: Builder, node: Node, x: Value) -> Value:
    require(
        not node.attrs["training_mode"] and len(node.outputs) == 1,
        f"expected training_mode 0 and 1 output; got {node.attrs['training_mode']} and {len(node.outputs)}",
    )
    for value in node.operands:
        require(value.dtype == x.dtype, f"{value.name!r} must be {x.dtype}; got {value.dtype}")
    per_channel = [-1, *[1] * (len(x.known_shape()) - 2)]
    scale, bias, mean, variance = (op.Reshape(value, per_channel) for value in node.operands[1:])
    return op.Add(op.Mul(op.Sub(x, mean), op.Div(scale, op.Sqrt(op.Add(variance, node.attrs["epsilon"])))), bias)


def _decompose_lp_norm(op: Builder, node: Node, x: Value) -> Value:
    norm = op.node(f"ReduceL{node.attrs['p']}", [x, [node.attrs["axis"]]]).output
    return op.Where(op.Equal(norm, 0.0), norm, op.Div(x, norm))


def _emit_reduction(op: Builder, node: Node, x: Value, kind: str = "Sum", **attrs: int) -> Value:
    return op.node(f"Reduce{kind}", [x, node.optional("axes")], node.attrs | attrs).output


def _decompose_log_sum_exp(op: Builder, node: Node, x: Value) -> Value:
    # The shift is clamped to a finite value, since inf - inf is NaN.
    shift = op.Clip(_emit_reduction(op, node, x, "Max", keepdims=1), -FLOAT64_MAX, FLOAT64_MAX)
    return op.Add(op.Log(_emit_reduction(op, node, op.Exp(op.Sub(x, shift)))), _emit_reduction(op, node, shift))


def _decompose_gelu(op: Builder, node: Node, x: Value) -> Value:
    if node.attrs["approximate"] == "tanh":
        gate = op.Tanh(op.Mul(op.Mul(x, op.Add(op.Mul(op.Mul(x, x), 0.044715), 1.0)), math.sqrt(2 / math.pi)))
    else:
        gate = op.Erf(op.Mul(x, math.sqrt(0.5)))
    return op.Mul(op.Mul(x, 0.5), op.Add(gate, 1.0))


def _decompose_elu(op: Builder, node: Node, x: Value) -> Value:
    divisor = node.attrs["alpha"] if node.op == "Celu" else 1
    negative_branch = op.Mul(op.Sub(op.Exp(_scale_by(op, x, 1 / divisor)), 1.0), node.attrs["alpha"])
    return _scale_by(op, op.Where(op.Greater(x, 0.0), x, negative_branch), node.attrs.get("gamma", 1))


def _decompose_leaky_relu(op: Builder, node: Node, x: Value) -> Value:
    return op.Where(op.Less(x, 0.0), op.Mul(x, node.optional(1) or node.attrs["alpha"]), x)


_FORMULAS: dict[str, Formula] = {
    "BatchNormalization": _decompose_batch_norm,
    "Gelu": _decompose_gelu,
    "Gemm": _decompose_gemm,
    "LpNormalization": _decompose_lp_norm,
    "Mean": lambda op, node, _: op.Div(functools.reduce(op.Add, node.operands), float(len(node.operands))),
    "RMSNormalization": _decompose_layer_norm,
    "ReduceL2": lambda op, node, x: op.Sqrt(_emit_reduction(op, node, x, "SumSquare")),
    "ReduceLogSum": lambda op, node, x: op.Log(_emit_reduction(op, node, x)),
    "ReduceLogSumExp": _decompose_log_sum_exp,
    "Sum": lambda op, node, _: functools.reduce(op.Add, node.operands),
    **dict.fromkeys(["Celu", "Elu", "Selu"], _decompose_elu),
    **dict.fromkeys(["LeakyRelu", "PRelu"], _decompose_leaky_relu),
    **dict.fromkeys(["LogSoftmax", "Softmax"], _decompose_softmax),
}

RULES = [
    make_rule(_FORMULAS, ["float64"]),
    make_rule({"LayerNormalization": _decompose_layer_norm}, ["float32", "float64"]),
]
