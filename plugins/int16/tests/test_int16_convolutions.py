"""Direct convolutions with precision="int16"."""

import functools

import numpy as np
import pytest
from oracle import run_onnxruntime

from opweld import SessionOptions, testing
from opweld_int16 import kernels, on_request

INT16 = SessionOptions(precision="int16")
assert_fusion = functools.partial(
    testing.assert_fuses, oracle=run_onnxruntime, tolerance=5e-4, near_misses=False, options=INT16
)


@pytest.fixture(autouse=True)
def convert_every_layer(monkeypatch):
    monkeypatch.setattr(kernels, "has_int16_arithmetic", lambda: True)
    monkeypatch.setattr(on_request, "MIN_SAVING", -np.inf)


@pytest.mark.parametrize(
    ("window", "attributes"), [("1, 1", "group = 1"), ("3, 2", "pads = [1, 0, 2, 1], strides = [2, 1]")]
)
def test_convolution(window, attributes):
    text = f"""(float[B,131,9,11] x, float[29,131,{window}] W, float[29] C) => (float[] y)
        {{ c = Conv<{attributes}>(x, W, C) y = Relu(c) }}"""
    assert assert_fusion(text, ["FusedConv + relu"]).steps[0].variant.startswith("int16")


def test_chain_with_a_residual():
    text = """(float[B,37,9,11] x, float[45,37,1,1] U, float[800,45,1,1] V, float[45,800,1,1] W) => (float[] y)
        { r = Conv(x, U) a = Relu(r) e = Conv(a, V) b = Relu(e) p = Conv(b, W) s = Add(p, a) y = Relu(s) }"""
    report = assert_fusion(text, ["ConvChain"])
    assert next(item.applied for item in report.passes if item.name == "int16_on_request") == 3


def test_infinities_reach_only_their_windows_before_the_activation():
    text = "(float[1,40,5,7] x, float[30,40,2,1] W) => (float[] y) { c = Conv(x, W) y = Relu(c) }"
    case = testing.parse(text)
    x = case.requests[0]["x"].copy()
    x[0, 3, 1, 2], x[0, 5:7, 3, 4] = np.inf, -np.inf
    (actual,), (expected,) = (testing.Runner(case.model, options=item).run({"x": x}) for item in (INT16, None))
    assert np.isnan(expected).any()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=5e-4 * expected[np.isfinite(expected)].max())


@pytest.mark.no_rerun
def test_grouped_convolutions_stay_in_float32():
    text = "(float[1,64,5,7] x, float[30,32,1,1] W) => (float[] y) { y = Conv<group = 2>(x, W) }"
    testing.assert_declines(text, "expected group=1", "int16_on_request", options=INT16, oracle=run_onnxruntime)
