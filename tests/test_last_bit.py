"""No pass changes a rounding whose last bit reaches a discontinuous operator, such as Floor or Cast."""

import numpy as np
import onnx
import pytest
from oracle import run_onnxruntime

import opweld
from opweld.testing import assert_fuses, parse

F32 = np.float32
INTEGERS = np.arange(1, 257, dtype=F32)

# Each produces `q`, which is an integer with a division, and 1 ulp off with a multiplication by the reciprocal.
QUOTIENTS = {
    "alone": ("q = Div(x, N)", INTEGERS * 41, {}),
    "after a convolution": (
        "c = Conv(x, W) q = Div(c, N)",
        np.ones((1, 1, 41), F32) * INTEGERS[:, None, None],
        {"W": np.ones((1, 1, 41), F32)},
    ),
    "per channel": (
        "c = Conv(x, W) q = Div(c, M)",
        np.ones((1, 1, 41), F32) * INTEGERS[:, None, None],
        {"W": np.ones((2, 1, 41), F32), "M": F32([[41], [41]])},
    ),
    "after an FC": (
        "c = MatMul(x, W) q = Div(c, N)",
        np.ones(41, F32) * INTEGERS[:, None],
        {"W": np.ones((41, 3), F32)},
    ),
    "after a matmul": ("t = Transpose(x) c = MatMul(x, t) q = Div(c, N)", np.ones(41, F32) * INTEGERS[:16, None], {}),
    "before a lookup": ("d = Div(x, N) q = MatMul(d, W)", (INTEGERS * 41).reshape(-1, 4), {"W": np.eye(4, dtype=F32)}),
    "through data movement": (
        "d = Div(x, N) r = Relu(d) t = Transpose(r) q = Neg(t)",
        (INTEGERS * 41).reshape(-1, 4),
        {},
    ),
}
CONSUMERS = {
    "cast": "y = Cast<to=7>(q)",
    "floor": "y = Floor(q)",
    "ceil": "y = Ceil(q)",
    "equal": "y = Equal(q, one)",
    "sign through tanh": "s = Sub(q, one) h = Tanh(s) y = Sign(h)",
    "root": "a = Abs(q) s = Sub(a, one) h = Sqrt(s) y = IsNaN(h)",
}


def build_model(body, x, constants):
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> g (float{list(x.shape)} x) => (y) {{ {body} }}'
    )
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    return proto


@pytest.mark.parametrize("pass_set", ["default", "onednn"])
@pytest.mark.parametrize("consumer", CONSUMERS)
@pytest.mark.parametrize("quotient", QUOTIENTS)
def test_division_before_discontinuous_op_is_preserved(quotient, consumer, pass_set):
    body, x, constants = QUOTIENTS[quotient]
    model = build_model(f"{body} {CONSUMERS[consumer]}", x, constants | {"N": F32(41), "one": F32(1)})
    (actual,) = opweld.InferenceSession(model, opweld.SessionOptions(pass_set=pass_set)).run(None, {"x": x})
    np.testing.assert_array_equal(actual, run_onnxruntime(model, {"x": x})[0], strict=True)


def test_layer_norm_before_cast_preserves_division():
    body = """m = ReduceMean(x, last) c = Sub(x, m) s = Mul(c, c) v = ReduceMean(s, last) e = Add(v, zero)
        r = Sqrt(e) n = Div(c, r) y = Cast<to=7>(n)"""
    x = INTEGERS[:, None] * F32([-1, 1])
    (actual,) = opweld.InferenceSession(build_model(body, x, {"last": [-1], "zero": F32(0)})).run(None, {"x": x})
    np.testing.assert_array_equal(actual, np.tile([-1, 1], (256, 1)))


def test_division_is_fused_before_inexact_matmul():
    text = """(float[n,8] x, float[8,6] A, float[6,4] B) => (int64[] y) <float three = {3}>
        { a = MatMul(x, A) d = Div(a, three) b = MatMul(d, B) y = ArgMax<axis=1>(b) }"""
    assert_fuses(text, ["FC + linear", "FC", "ArgMax"], near_misses=False)


def test_rounding_analysis_scales_to_long_chain():
    chain = " ".join(f"h{i + 1} = Div(h{i}, three)" for i in range(3000))
    model = parse(f"(float[2] h0) => (float[] y) <float three = {{3}}> {{ {chain} y = Floor(h3000) }}").model
    passes = {item.name: item for item in opweld.InferenceSession(model).explain().passes}
    assert (passes["one_spelling"].applied, len(passes["one_spelling"].declined)) == (0, 3000)
