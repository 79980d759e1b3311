"""An operator that few networks use  ->  its formula, in operators that have native kernels"""

import math

import numpy as np
import onnx
from onnx import TensorProto

from opweld import Builder, Node, Value, dims, require
from opweld_decompose.formulas import Formula, compute_mean_square, make_rule, subtract_mean

MAX_INPUTS = 15
VARIANCE_EPSILON = 1e-9  # of MeanVarianceNormalization, before it became an attribute


def _cast_like(op: Builder, x: Value, like: Value) -> Value:
    assert like.dtype
    return op.Cast(x, to=onnx.helper.np_dtype_to_tensor_dtype(like.dtype))


def _make_indices(op: Builder, x: Value, axis: int) -> Value:
    """0, 1, 2, ... along one of x's axes, in a shape that broadcasts against x."""
    rank = len(x.known_shape())
    require(-rank <= axis < rank, f"axis must be in [{-rank}, {rank}); got {axis}")
    return op.Reshape(op.Range(0, op.Gather(op.Shape(x), axis), 1), [-1, *[1] * (rank - 1 - axis % rank)])


def _decompose_affine_grid(op: Builder, node: Node, theta: Value) -> Value:
    (length,) = dims.static(node.input("size").shape) or [0]
    require(length in (4, 5), f"size must have shape [4] or [5]; got {node.input('size').shape}")
    spatial_rank, sizes = length - 2, op.Cast(node.input("size"), to=TensorProto.FLOAT)

    def gather_column(index: int) -> Value:
        return op.Unsqueeze(op.Gather(theta, index, axis=2), list(range(1, spatial_rank + 1)))

    grid = gather_column(spatial_rank)
    for index in range(spatial_rank):  # x is the last axis
        size = op.Gather(sizes, length - 1 - index)
        doubled = op.Mul(op.Range(np.float32(0), size, 1.0), 2.0)
        if node.attrs["align_corners"]:
            coordinates = op.Div(doubled, op.Max(op.Sub(size, 1.0), 1.0))
        else:
            coordinates = op.Div(op.Add(doubled, 1.0), size)
        grid = op.Add(
            grid, op.Mul(op.Reshape(op.Sub(coordinates, 1.0), [-1, *[1] * (index + 1)]), gather_column(index))
        )
    return grid


def _decompose_bernoulli(op: Builder, node: Node, x: Value) -> Value:
    return _cast_like(op, op.Less(op.RandomUniformLike(x, seed=node.attrs.get("seed")), x), node.output)


def _decompose_dropout(op: Builder, node: Node, x: Value) -> list[Value]:
    training, seed = node.optional("training_mode") or np.False_, node.attrs.get("seed")
    ratio = op.Reshape(op.Where(training, op.Cast(node.optional("ratio") or 0.5, to=TensorProto.FLOAT), 0.0), [])
    mask = op.GreaterOrEqual(op.RandomUniformLike(x, seed=None if seed is None else float(seed)), ratio)
    return [op.Where(mask, op.Div(x, op.Sub(1.0, ratio)), 0.0), mask]


def _decompose_eye_like(op: Builder, node: Node, x: Value) -> Value:
    require(x.rank == 2, f"the input must have rank 2; got {x.rank}")
    return _cast_like(
        op, op.Equal(op.Add(_make_indices(op, x, 0), node.attrs["k"]), _make_indices(op, x, 1)), node.output
    )


def _decompose_hardmax(op: Builder, node: Node, x: Value) -> Value:
    axis = node.attrs["axis"]
    require(0 not in x.known_shape(), f"the input must not be empty; got shape {x.shape}")
    return _cast_like(op, op.Equal(_make_indices(op, x, axis), op.ArgMax(x, axis=axis)), x)


def _decompose_log1p(op: Builder, _: Node, x: Value) -> Value:
    """The correction term compensates for the rounding error of x + 1."""
    total = op.Add(x, 1.0)
    correction = op.Div(op.Sub(x, op.Sub(total, 1.0)), total)
    return op.Where(op.Less(op.Abs(x), 0.5), op.Add(op.Log(total), correction), op.Log(total))


def _decompose_expm1(op: Builder, _: Node, x: Value) -> Value:
    return op.Mul(op.Tanh(op.Mul(x, 0.5)), op.Add(op.Exp(x), 1.0))


def _decompose_lp_pool(op: Builder, node: Node, x: Value) -> Value:
    window = dict(node.attrs)
    p = float(window.pop("p"))
    require(p > 0, f"p must be positive; got {p}")
    powers = op.Pow(op.Abs(x), p)
    if node.op == "GlobalLpPool":
        sums = op.ReduceSum(powers, list(range(2, len(x.known_shape()))), noop_with_empty_axes=1)
    else:
        require(not window["ceil_mode"], f"ceil_mode must be 0; got {window['ceil_mode']}")
        sums = op.Mul(op.AveragePool(powers, **window, count_include_pad=1), float(math.prod(window["kernel_shape"])))
    return op.Sqrt(sums) if p == 2 else op.Pow(sums, 1 / p)


def _decompose_mean_variance_norm(op: Builder, node: Node, x: Value) -> Value:
    axes = list(node.attrs["axes"])
    x, _ = subtract_mean(op, x, axes)
    return op.Div(x, op.Add(op.Sqrt(compute_mean_square(op, x, axes)), node.attrs.get("epsilon", VARIANCE_EPSILON)))


def _split_variadic(op: Builder, node: Node, _: Value) -> Value | None:
    """The native kernel accepts at most MAX_INPUTS inputs."""
    if len(node.operands) <= MAX_INPUTS:
        return None
    kind, (result, *rest) = "Sum" if node.op == "Mean" else node.op, node.operands
    for first in range(0, len(rest), MAX_INPUTS - 1):
        result = op.node(kind, [result, *rest[first : first + MAX_INPUTS - 1]]).output
    return op.Div(result, float(len(node.operands))) if node.op == "Mean" else result


def _decompose_mixed_pow(op: Builder, node: Node, x: Value) -> Value | None:
    """float64 preserves the parity of integer exponents up to 2**53. The float32 kernel accepts a constant one."""
    exponent = node.input(1)
    if exponent.dtype is None or exponent.dtype == x.dtype or (x.dtype == "float32" and exponent.scalar is not None):
        return None
    if x.dtype != "float32" and x.dtype != "float64" and exponent.dtype.kind in "iu":
        return op.Pow(x, _cast_like(op, exponent, x))
    f64_operands = (
        value if value.dtype == "float64" else op.Cast(value, to=TensorProto.DOUBLE) for value in (x, exponent)
    )
    return op.Pow(*f64_operands) if x.dtype == "float64" else _cast_like(op, op.Pow(*f64_operands), x)


def _decompose_reverse_sequence(op: Builder, node: Node, x: Value) -> Value:
    time_axis, batch_axis = node.attrs["time_axis"], node.attrs["batch_axis"]
    require(time_axis != batch_axis, f"time_axis and batch_axis must differ; both are {time_axis}")
    time_steps = _make_indices(op, x, time_axis)
    last = op.Reshape(op.Sub(node.input("sequence_lens"), 1), [-1, *[1] * (len(x.known_shape()) - 1 - batch_axis)])
    sources = op.Where(op.Greater(time_steps, last), time_steps, op.Sub(last, time_steps))
    return op.GatherElements(x, op.Expand(sources, op.Shape(x)), axis=time_axis)


def _decompose_shrink(op: Builder, node: Node, x: Value) -> Value:
    bound, bias = node.attrs["lambd"], node.attrs["bias"]
    return op.Where(op.Less(x, -bound), op.Add(x, bias), op.Where(op.Greater(x, bound), op.Sub(x, bias), 0.0))


_FLOAT32_FORMULAS: dict[str, Formula] = {
    "AffineGrid": _decompose_affine_grid,
    "Bernoulli": _decompose_bernoulli,
    "Dropout": _decompose_dropout,
    "GlobalLpPool": _decompose_lp_pool,
    "LpPool": _decompose_lp_pool,
    **dict.fromkeys(["Max", "Mean", "Min", "Sum"], _split_variadic),
}
_FLOAT_FORMULAS: dict[str, Formula] = {
    "Expm1": _decompose_expm1,
    "Hardmax": _decompose_hardmax,
    "Log1p": _decompose_log1p,
    "MeanVarianceNormalization": _decompose_mean_variance_norm,
    "Shrink": _decompose_shrink,
}

RULES = [
    make_rule(_FLOAT32_FORMULAS, ["float32"]),
    make_rule(_FLOAT_FORMULAS, ["float32", "float64"]),
    make_rule(
        {"EyeLike": _decompose_eye_like, "Pow": _decompose_mixed_pow, "ReverseSequence": _decompose_reverse_sequence},
        ["float32", "float64", "int64", "int32"],
    ),
    make_rule({"Relu": lambda op, _, x: op.Max(x, np.zeros((), x.dtype))}, ["int64", "int32", "int8"]),
]
