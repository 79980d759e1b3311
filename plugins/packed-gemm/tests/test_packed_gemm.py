"""The packed and the paired GEMM, and the passes that merge matmuls."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from ml_dtypes import bfloat16
from oracle import run_onnxruntime

import opweld
import opweld_native as native
from opweld import SessionOptions, testing

assert_fusion = functools.partial(testing.assert_fuses, oracle=run_onnxruntime, tolerance=1e-5)
assert_refusal = functools.partial(testing.assert_declines, oracle=run_onnxruntime)
UNPAIRED = SessionOptions(disabled_passes=["paired_fc"])
VARIANTS = {"packed_fc": "plain", "paired_fc": "paired"}
ROWS = [{"B": 1, "T": 1}, {"B": 3, "T": 7}, {"B": 2, "T": 223}, {"B": 0, "T": 2}]


@pytest.fixture(params=["packed_fc", "paired_fc"], scope="module")
def kernel(request):
    """Each kernel, also on CPUs where it would not be chosen."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(native._native, "instruction_set", lambda: "avx2")
        patch.setattr(native._native, "has_spare_adders", lambda: request.param == "paired_fc")
        yield request.param


def get_variants(report):
    return [step.variant for step in report.steps]


def draw_weights(rng, shape):
    return rng.standard_normal(shape) / shape[0] ** 0.5


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    rows=st.sampled_from([*range(1, 24), 61, 431]),
    k=st.sampled_from([97, 128, 200, 1025, 2100]),
    columns=st.integers(95, 200),
    addend=st.sampled_from(["{rows},{columns}", "{rows},1", "1,{columns}"]),
    threads=st.integers(1, 3),
)
def test_any_shape(kernel, rows, k, columns, addend, threads):
    text = f"""(float[{rows},{k}] x, float[{k},{columns}] W, float[{columns}] C,
        float[{addend.format(rows=rows, columns=columns)}] r) => (float[] y)
        {{ m = MatMul(x, W) a = Add(m, C) s = Add(a, r) t = Tanh(s) y = Mul(t, r) }}"""
    options = SessionOptions(threads)
    report = assert_fusion(
        text, {"FC": 1, "Tanh": 0}, [kernel], values={"W": draw_weights}, options=options, near_misses=False
    )
    assert get_variants(report) == [VARIANTS[kernel]]


@pytest.mark.parametrize("kernel", ["paired_fc"], indirect=True)
@pytest.mark.parametrize(("dtype", "variant"), [(np.float32, "paired"), (bfloat16, "paired, bfloat16 storage")])
def test_the_guard_passes_typical_rows_to_the_paired_gemm(kernel, dtype, variant):
    """Scaling by 2**60 is exact and forces the fallback, so only the paired GEMM can change a row's rounding."""
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((23, 300), np.float32), rng.standard_normal((300, 270)).astype(dtype)
    text = "(float[T,300] x, float[300,270] W) => (float[] y) { y = MatMul(x, W) }"
    runner = testing.Runner(testing.parse(text, values={"W": weights.astype(np.float32)}).model)
    actual, fallback = (runner.run({"x": x * scale})[0] / scale for scale in (1.0, 2.0**60))
    assert get_variants(runner.report) == [variant]
    assert (actual != fallback).any(axis=1).all()
    np.testing.assert_allclose(actual, fallback, atol=1e-3)


def test_matmuls_of_one_input_are_joined(kernel):
    text = """(float[B,T,101] x, float[101,70] Q, float[101,33] K, float[45,101] V, float[70] C)
        => (float[] q, float[] k, float[] v) { m = MatMul(x, Q) q = Add(m, C) k = MatMul(x, K)
        w = Transpose(V) v = MatMul(x, w) }"""
    assert get_variants(assert_fusion(text, ["JoinedFC"], [kernel], sizes=ROWS)) == [VARIANTS[kernel]]


def make_gated_graph(
    gate="s = Sigmoid(g) a = Mul(g, s)", product="Mul(a, u)", width=100, other=None, outputs="float[] y"
):
    return f"""(float[B,T,101] x, float[101,{width}] G, float[101,{other or width}] U, float[{width}] C,
        float[B,T,{width}] r) => ({outputs}) {{ m = MatMul(x, G) g = Add(m, C) u = MatMul(x, U) {gate} p = {product}
        y = Add(p, r) }}"""


@pytest.mark.parametrize("gate", ["s = Sigmoid(g) a = Mul(g, s)", "a = Relu(g)", "a = Identity(g)"])
@pytest.mark.parametrize("product", ["Mul(a, u)", "Mul(u, a)"])
def test_gated_feed_forward(kernel, gate, product):
    report = assert_fusion(
        make_gated_graph(gate, product),
        ["GatedFC + add"],
        [kernel],
        sizes=ROWS,
        values={"G": draw_weights, "U": draw_weights},
    )
    assert get_variants(report) == [VARIANTS[kernel]]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"other": 1}, "weights of equal shape"),
        ({"outputs": "float[] y, float[] u"}, "another consumer"),
        ({"gate": "a = Relu(g) t = Tanh(u)", "product": "Mul(a, t)"}, "both factors"),
    ],
)
def test_gate_refusals(kernel, change, reason):
    assert_refusal(make_gated_graph(**change), reason, "fc_gated")


def make_split_graph(gate="a = Swish(g) y = Mul(a, u)", split="Split<axis=-1, num_outputs=2>(b)", outputs="float[] y"):
    return f"""(float[B,T,101] x, float[101,190] W, float[190] C) => ({outputs}) <int64[2] sizes = {{189, 1}}>
        {{ m = MatMul(x, W) b = Add(m, C) g, u = {split} {gate} }}"""


@pytest.mark.parametrize("gate", ["a = Gelu(g) y = Mul(a, u)", "a = Relu(u) y = Mul(g, a)"])
def test_gate_after_split(kernel, gate):
    assert_fusion(make_split_graph(gate), ["GatedFC"], [kernel], sizes=ROWS, values={"W": draw_weights}, opset=21)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"split": "Split<axis=2>(b, sizes)"}, "equal halves"),
        ({"split": "Split<axis=0, num_outputs=2>(b)"}, "equal halves"),
        *(({"outputs": f"float[] y, float[] {name}"}, "another consumer") for name in "bgua"),
    ],
)
def test_split_refusals(kernel, change, reason):
    assert_refusal(
        make_split_graph("a = Relu(g) y = Mul(a, u)", **change), reason, "fc_gated", opset=21, sizes=[{"B": 2, "T": 3}]
    )


@pytest.mark.parametrize("columns", [1, 7, 16, 40, 64, 65, 130, 1003, 4112])
@pytest.mark.parametrize("k", [3, 101, 1601])
@pytest.mark.parametrize("is_gated", [False, True])
def test_gemv_with_any_column_count(columns, k, is_gated):
    rng = np.random.default_rng([columns, k])
    x, residual = rng.standard_normal((1, k), np.float32), rng.standard_normal((1, columns), np.float32)
    g, u = rng.standard_normal((2, k, columns), np.float32) / np.float32(k**0.5)
    bias = rng.standard_normal(columns, np.float32)
    text = f"""(float[n,{k}] x, float[{k},{columns}] G, float[{k},{columns}] U, float[{columns}] C,
        float[n,{columns}] r) => (y) {{ m = MatMul(x, G) b = Add(m, C) a = Tanh(b) u = MatMul(x, U) p = Mul(a, u)
        y = Add({"p" if is_gated else "a"}, r) }}"""
    model = testing.parse(text, values={"G": g, "U": u, "C": bias}).model.SerializeToString()
    results = [
        opweld.InferenceSession(model, opweld.SessionOptions(threads)).run(None, {"x": x, "r": residual})[0]
        for threads in (1, 3)
    ]
    expected = np.tanh(x.astype(float) @ g + bias) * (x.astype(float) @ u if is_gated else 1) + residual
    np.testing.assert_allclose(results[0], expected, rtol=0, atol=1e-5)
    np.testing.assert_array_equal(*results)


def test_different_post_ops_are_not_joined(kernel):
    text = """(float[T,9] x, float[9,5] Q, float[9,4] K) => (float[] q, float[] k)
        { m = MatMul(x, Q) q = Relu(m) k = MatMul(x, K) }"""
    assert_refusal(text, "different post-ops", "fc_joined")


@pytest.mark.onednn
def test_non_constant_weights_fall_back_to_onednn(kernel):
    text = "(float[T,9] x, float[9,5] w, float[5] C) => (float[] y) { m = MatMul(x, w) y = Add(m, C) }"
    assert assert_refusal(text, "not constant", kernel).steps[0].kernel == "onednn_fc"


@pytest.mark.onednn
def test_fallback_to_onednn_without_avx2(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(native._native, "instruction_set", lambda: "baseline")
    report = assert_refusal(
        "(float[T,9] x, float[9,5] W) => (float[] y) { y = MatMul(x, W) }", "only with AVX2", "packed_fc"
    )
    assert report.steps[0].kernel == "onednn_fc"


@pytest.mark.parametrize(("last", "variant"), [(0.5, "plain, bfloat16 storage"), (1 + 2**-20, "plain")])
def test_weights_are_stored_as_bfloat16_only_without_loss(kernel, last, variant):
    weights = np.random.default_rng(0).integers(-128, 128, (300, 270)).astype(np.float32) / 64
    weights[-1, -1] = last
    text = "(float[300,300] x, float[300,270] W) => (float[] y) { y = MatMul(x, W) }"
    values = {"W": weights, "x": np.eye(300)}
    report = assert_fusion(text, ["FC"], ["packed_fc"], values=values, options=UNPAIRED, tolerance=0, near_misses=False)
    assert get_variants(report) == [variant]
    assert_fusion(text, ["FC"], [kernel], values={"W": weights}, near_misses=False)


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_consecutive_runs_on_one_matrix(kernel, threads):
    """The second run iterates over the panels in reverse order."""
    text = "(float[2,130] x, float[130,1700] W) => (float[] y) { y = MatMul(x, W) }"
    assert_fusion(text, ["FC"], [kernel], sizes=[{}] * 3, options=SessionOptions(threads), near_misses=False)
