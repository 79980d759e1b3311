"""Subnormal values count as zero in matmuls, convolutions and attention, and nowhere else."""

import ctypes
import threading

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
import opweld_native
from opweld.testing import parse

F32 = np.float32
TINY = F32(1e-40)
PASS_SETS = ["default", pytest.param("onednn", marks=pytest.mark.onednn)]


def make_positive(*shape):
    return np.random.default_rng(sum(shape)).uniform(1, 2, shape).astype(F32)


def make_signed(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, F32)


def build_model(body, x, **constants):
    values = {"x": x} | {name: np.asarray(array) for name, array in constants.items()}
    inputs = ", ".join(f"float{list(array.shape) or ''} {name}" for name, array in values.items())
    return parse(f"({inputs}) => (float[] y) {{ {body} }}", opset=23, values=values).model


def run_graph(body, x, pass_set="default", **constants):
    options = opweld.SessionOptions(pass_set=pass_set, intra_op_num_threads=3)
    return opweld.InferenceSession(build_model(body, x, **constants), options).run(None, {"x": x})[0]


def is_zero(array):
    return not (array.view(np.uint32) << 1).any()


LAYERS = {
    "fc": ("y = MatMul(x, W)", (203, 260), (260, 310)),
    "gemv": ("y = MatMul(x, W)", (1, 900), (900, 1100)),
    "batched": ("y = MatMul(x, W)", (5, 70, 90), (5, 90, 110)),
    "pointwise": ("y = Conv(x, W)", (1, 40, 50, 60), (70, 40, 1, 1)),
    "winograd": ("y = Conv<pads=[1,1,1,1]>(x, W)", (1, 64, 30, 34), (80, 64, 3, 3)),
    "depthwise": ("y = Conv<group=48>(x, W)", (1, 48, 90, 100), (48, 1, 3, 5)),
    "transposed": ("y = ConvTranspose<strides=[2,2]>(x, W)", (1, 40, 30, 50), (40, 24, 2, 2)),
}


@pytest.mark.parametrize("pass_set", PASS_SETS)
@pytest.mark.parametrize("operand", ["x", "W"])
@pytest.mark.parametrize("layer", LAYERS)
def test_subnormal_operand_is_zero_on_every_thread(layer, operand, pass_set):
    body, x_shape, weight_shape = LAYERS[layer]
    # Without flushing, the products are about 1e-30.
    scales = {"x": F32(1e10), "W": F32(1e10), operand: TINY}
    y = run_graph(body, make_signed(*x_shape) * scales["x"], pass_set, W=make_signed(*weight_shape) * scales["W"])
    assert is_zero(y)


def test_subnormal_attention_values_are_zero():
    x = make_signed(2, 3, 70, 16)
    assert is_zero(run_graph("y = Attention(x, x, V)", x, V=make_signed(2, 3, 70, 24) * TINY))


@pytest.mark.parametrize(
    ("consumer", "oracle"),
    [
        ("g = Greater(p, ZERO) y = Cast<to=1>(g)", np.sign),
        ("g = Cast<to=9>(p) y = Cast<to=1>(g)", np.sign),
        ("y = Sign(p)", np.sign),
        ("y = Log(p)", np.log),
        ("y = Div(SMALL, p)", lambda p: 1e-30 / p),
        ("r = Relu(p) t = Neg(r) u = Add(t, ZERO) y = Div(SMALL, u)", lambda p: -1e-30 / p),
        ("q = MatMul(p, EYE) y = Log(q)", np.log),
        ("n = ReduceMax(p) y = Div(p, n)", lambda p: p / p.max()),
    ],
)
def test_result_keeps_subnormals_before_sensitive_consumer(consumer, oracle):
    x, weights = make_positive(7, 5) * TINY, make_positive(5, 9)
    constants = {"W": weights, "ZERO": F32(0), "SMALL": F32(1e-30), "EYE": np.eye(9, dtype=F32)}
    y = run_graph(f"p = MatMul(x, W) {consumer}", x, **constants)
    np.testing.assert_allclose(y, oracle(x.astype(float) @ weights), rtol=1e-4)


def test_fused_divisor_keeps_subnormals():
    x, weights = make_positive(7, 9) * F32(1e-30), make_positive(9, 9)
    y = run_graph("p = MatMul(x, W) d = Mul(x, S) y = Div(p, d)", x, W=weights, S=F32(1e-9))
    np.testing.assert_allclose(y, x.astype(float) @ weights / (x.astype(float) * 1e-9), rtol=1e-4)


def test_bias_ends_sensitivity():
    x, bias = make_positive(7, 5) * F32(1e20), np.full(9, 1e-25, F32)
    body = "p = MatMul(x, W) q = MatMul(p, EYE) r = Add(q, B) y = Log(r)"
    y = run_graph(body, x, W=make_positive(5, 9) * TINY, EYE=make_positive(9, 9), B=bias)
    np.testing.assert_allclose(y, np.log(np.broadcast_to(bias, y.shape)), rtol=1e-6)


@pytest.mark.parametrize("pass_set", PASS_SETS)
def test_later_step_and_caller_keep_subnormals(pass_set):
    x = make_positive(600, 310) * TINY
    body = "p = MatMul(x, W) s = Add(x, x) y = Concat<axis=1>(p, s)"
    y = run_graph(body, x, pass_set, W=make_positive(310, 200))
    assert is_zero(y[:, :200])
    np.testing.assert_array_equal(y[:, 200:], x + x)
    assert not is_zero(x + x)


@pytest.mark.onednn
def test_openmp_team_returns_to_default_mode():
    x = make_positive(600, 310)
    run_graph("y = MatMul(x, W)", x, "onednn", W=make_positive(310, 200))
    results = {}

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def add_subnormals(_):
        results[threading.get_native_id()] = not is_zero(TINY + TINY)

    ctypes.CDLL(opweld_native._native.__file__).GOMP_parallel(add_subnormals, None, 3, 0)
    assert list(results.values()) == [True] * 3


@pytest.mark.parametrize(("x_scale", "weight_scale"), [(1e-36, 1e5), (1e30, 1e-36), (1e-18, 1e-18), (1e-15, 1e-15)])
@pytest.mark.parametrize("layer", ["fc", "winograd"])
def test_small_normal_operands_meet_contract(layer, x_scale, weight_scale):
    body, x_shape, weight_shape = LAYERS[layer]
    x = np.copysign(make_positive(*x_shape), make_signed(*x_shape))
    weights = np.copysign(make_positive(*weight_shape), make_signed(*weight_shape))
    y = run_graph(body, x * F32(x_scale), W=weights * F32(weight_scale)).astype(float) / (x_scale * weight_scale)
    (expected,) = run_onnxruntime(build_model(body, x, W=weights), {"x": x})
    (magnitudes,) = run_onnxruntime(build_model(body, x, W=abs(weights)), {"x": abs(x)})
    assert (abs(y - expected) <= 5e-5 * magnitudes).all()
