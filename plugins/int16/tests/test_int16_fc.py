"""FC layers with precision="int16", against float64 and ONNX Runtime."""

import functools
import pickle

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
import opweld_native
from opweld import SessionOptions, testing
from opweld_int16 import kernels, on_request

ROWS = [{"B": 1, "T": 1}, {"B": 3, "T": 7}, {"B": 2, "T": 113}, {"B": 0, "T": 2}]
TOLERANCE = 5e-4
requires_own_gemm = pytest.mark.skipif(
    opweld_native.instruction_set() == "baseline", reason="oneDNN's FC layers are not merged"
)


@pytest.fixture(params=["int16_fc", "int16_storage_fc"])
def kernel(request, monkeypatch):
    """Each kernel for layers of any size, also on CPUs where it would not be chosen."""
    monkeypatch.setattr(kernels, "has_int16_arithmetic", lambda: request.param == "int16_fc")
    monkeypatch.setattr(on_request, "MIN_SAVING", -np.inf)
    monkeypatch.setattr(on_request.costs, "MAX_CACHED_WEIGHT_COUNT", 0)
    return request.param


@pytest.fixture
def assert_fusion(kernel):
    settings = {"oracle": run_onnxruntime, "tolerance": TOLERANCE, "near_misses": False, "sizes": ROWS}
    return functools.partial(testing.assert_fuses, kernels=[kernel], options=make_options(), **settings)


def make_options(thread_count=1):
    return SessionOptions(thread_count, precision="int16")


def make_matmul(weights):
    text = "(float[T,{0}] x, float[{0},{1}] W) => (float[] y) {{ y = MatMul(x, W) }}".format(*weights.shape)
    return testing.parse(text, values={"W": weights}).model


def run_matmul(x, weights, is_quantized=True):
    """Returns x @ weights, after checking that each row alone gives the same bits."""
    runner = testing.Runner(make_matmul(weights), options=make_options())
    (y,) = runner.run({"x": x})
    assert ("int16" in runner.report.steps[0].variant) == is_quantized
    for index in range(len(x) if is_quantized else 0):
        np.testing.assert_array_equal(runner.run({"x": x[index, None]})[0][0], y[index])
    return y


def multiply_in_float64(x, weights):
    with np.errstate(invalid="ignore"):
        return (x.astype(float)[:, :, None] * weights).sum(1)


def draw_operands(row_count, k, column_count):
    rng = np.random.default_rng(0)
    return rng.standard_normal((row_count, k), np.float32), rng.standard_normal((k, column_count), np.float32)


def assert_close(actual, x, weights):
    """Compares each output at the scale of its own row and column."""
    x, weights = x.astype(float), weights.astype(float)
    scales = np.linalg.norm(x, axis=1)[:, None] * np.linalg.norm(weights, axis=0) / len(weights) ** 0.5
    assert (abs(actual - x @ weights) <= 2 * TOLERANCE * scales).all()


def test_bias_and_post_ops(assert_fusion):
    text = """(float[B,T,901] x, float[901,43] W, float[43] C, float[B,T,43] r) => (float[] y)
        { m = MatMul(x, W) a = Add(m, C) s = Add(a, r) y = Relu(s) }"""
    assert_fusion(text, ["FC + add + relu"])


@requires_own_gemm
def test_joined_weights(assert_fusion):
    text = """(float[B,T,131] x, float[131,70] Q, float[131,33] K, float[45,131] V, float[70] C)
        => (float[] q, float[] k, float[] v) { m = MatMul(x, Q) q = Add(m, C) k = MatMul(x, K)
        w = Transpose(V) v = MatMul(x, w) }"""
    assert_fusion(text, ["JoinedFC"])


@requires_own_gemm
def test_gate(assert_fusion):
    text = """(float[B,T,131] x, float[131,103] G, float[131,103] U, float[103] C, float[B,T,103] r) => (float[] y)
        { m = MatMul(x, G) g = Add(m, C) u = MatMul(x, U) s = Sigmoid(g) a = Mul(g, s) p = Mul(a, u) y = Add(p, r) }"""
    assert_fusion(text, ["GatedFC + add"])


def test_general_epilogue(assert_fusion):
    text = """(float[B,T,131] x, float[131,43] W) => (float[] y)
        { m = MatMul(x, W) a = Abs(m) s = Sub(a, m) y = Max(s, m) }"""
    assert_fusion(text, ["FusedEpilogue"], kernels=[], tolerance=2 * TOLERANCE)
    runner = testing.Runner(testing.parse(text).model, options=make_options())
    assert "int16" in runner.report.steps[0].variant


@pytest.mark.parametrize("shape", [(2, 1, 7), (4, 17, 9), (5, 128, 24), (7, 129, 200), (11, 1700, 41)], ids=str)
def test_any_shape(kernel, shape):
    x, weights = draw_operands(*shape)
    assert_close(run_matmul(x, weights), x, weights)


def test_empty_weights(kernel):
    x, weights = draw_operands(3, 0, 5)
    (y,) = testing.Runner(make_matmul(weights), options=make_options()).run({"x": x})
    np.testing.assert_array_equal(y, np.zeros((3, 5)))


def test_rows_and_columns_of_any_magnitude(kernel):
    x, weights = draw_operands(7, 300, 5)
    x *= np.array([0, 1e-28, 1e-17, 1, 1e10, 1e20, 1e30], np.float32)[:, None]
    weights *= np.array([0, 1e-4, 1, 1e3, 1e5], np.float32)
    assert_close(run_matmul(x, weights), x, weights)
    assert_close(run_matmul(weights.T.copy(), x.T[:, :-1].copy()), weights.T, x.T[:, :-1])


def test_operands_at_the_integer_limits(kernel):
    """Equal operands maximize the int32 sum, and one-hot ones the int16 sum of an input and a weight."""
    x = np.concatenate([np.ones((1, 256)), draw_operands(2, 256, 1)[0], np.eye(5, 256)], dtype=np.float32)
    weights = np.concatenate([x, -x]).T.copy()
    actual, norms = run_matmul(x, weights), np.linalg.norm(x, axis=1)[:, None] * np.linalg.norm(weights, axis=0)
    assert (abs(actual - multiply_in_float64(x, weights)) <= TOLERANCE * norms).all()


def test_rows_that_are_not_finite(kernel):
    x, weights = draw_operands(9, 900, 103)
    weights[3, :10], weights[3, 10:20] = 0, 1e-12
    x[1, 3], x[2, [3, 40]], x[3, [5, 899]], x[4], x[6, 130] = np.inf, -np.inf, np.inf, np.inf, np.nan
    x[7, 1:3] = np.nan, np.inf
    actual, is_finite = run_matmul(x, weights), np.isfinite(x).all(1)
    np.testing.assert_array_equal(actual[~is_finite], multiply_in_float64(x[~is_finite], weights))
    assert_close(actual[is_finite], x[is_finite], weights)


@pytest.mark.parametrize("weight", [np.nan, -np.inf, 1e36])
def test_weights_beyond_the_range_stay_in_float32(kernel, weight):
    x, weights = draw_operands(3, 300, 41)
    weights[290, 40] = weight
    np.testing.assert_allclose(run_matmul(x, weights, False), multiply_in_float64(x, weights), rtol=1e-5, atol=1e-4)


def test_results_depend_on_neither_batch_nor_thread_count(kernel):
    text = """(float[T,900] x, float[900,200] W, float[200] C, float[T,200] r) => (float[] y)
        { m = MatMul(x, W) a = Add(m, C) s = Add(a, r) y = HardSwish(s) }"""
    case = testing.parse(text, sizes=[{"T": 250}])
    sessions = [opweld.InferenceSession(case.model.SerializeToString(), make_options(count)) for count in (1, 3)]
    (expected,) = sessions[0].run(None, case.requests[0])
    for rows in slice(None), slice(7, 8), slice(5, 19):
        feeds = {name: array[rows] for name, array in case.requests[0].items()}
        np.testing.assert_array_equal(sessions[1].run(None, feeds)[0], expected[rows])


@pytest.mark.no_rerun
def test_optimized_files_and_pickles(tmp_path):
    x, weights = draw_operands(5, 512, 640)
    opweld.optimize(make_matmul(weights).SerializeToString(), tmp_path / "model.onnx", make_options())
    session = opweld.InferenceSession(tmp_path / "model.onnx", make_options())
    for candidate in session, pickle.loads(pickle.dumps(session)):
        np.testing.assert_array_equal(candidate.run(None, {"x": x})[0], run_matmul(x, weights))


@pytest.mark.no_rerun
def test_nothing_is_quantized_by_default():
    runner = testing.Runner(make_matmul(draw_operands(1, 512, 640)[1]))
    assert not runner.report.steps[0].kernel.startswith("int16")


@pytest.mark.no_rerun
@pytest.mark.parametrize(("has_arithmetic", "reason"), [(True, "too small to gain"), (False, "weights for int16")])
def test_small_layers_stay_in_float32(monkeypatch, has_arithmetic, reason):
    monkeypatch.setattr(kernels, "has_int16_arithmetic", lambda: has_arithmetic)
    text = "(float[T,300] x, float[300,3] W) => (float[] y) { y = MatMul(x, W) }"
    testing.assert_declines(text, reason, "int16_on_request", options=make_options(), oracle=run_onnxruntime)
