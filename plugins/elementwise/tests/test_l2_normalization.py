import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
from opweld import testing

SETTINGS = {"plugins": ["simplify", "elementwise"], "oracle": run_onnxruntime, "near_misses": False, "opset": 18}
CONSTANTS = "int64[1] last = {-1}, int64[1] first = {0}, float epsilon = {1e-12}, float half = {0.5}"
FORMS = {
    "division": "g = ReduceL2(x, last) y = Div(x, g)",
    "expand": "g = ReduceL2(x, last) c = Clip(g, epsilon) s = Shape(x) e = Expand(c, s) y = Div(x, e)",
    "unsqueeze": "g = ReduceL2<keepdims=0>(x, last) c = Max(g, epsilon) u = Unsqueeze(c, last) y = Div(x, u)",
    "power": "p = Mul(x, x) s = ReduceSum(p, last) g = Pow(s, half) a = Add(epsilon, g) y = Div(x, a)",
    "reciprocal": "s = ReduceSumSquare(x, last) g = Sqrt(s) r = Reciprocal(g) y = Mul(r, x)",
    "operator": "y = LpNormalization(x)",
}


def make_graph(program):
    return f"(float[n,c] x) => (float[] y) <{CONSTANTS}> {{ {program} }}"


def run_program(program, x, thread_count=1):
    model = testing.parse(make_graph(program), opset=18).model.SerializeToString()
    return opweld.InferenceSession(model, opweld.SessionOptions(thread_count)).run(None, {"x": x})[0]


@pytest.mark.parametrize("form", FORMS)
def test_each_form_runs_as_one_step(form):
    sizes = [{"n": 3, "c": 5}, {"n": 1, "c": 1}, {"n": 2101, "c": 19}, {"n": 131, "c": 387}, {"n": 3, "c": 16411}]
    testing.assert_fuses(make_graph(FORMS[form]), ["Elementwise"], **SETTINGS, sizes=sizes)


@pytest.mark.parametrize("form", ["expand", "unsqueeze", "operator"])
def test_near_misses(form):
    testing.assert_fuses(make_graph(FORMS[form]), ["Elementwise"], **SETTINGS | {"near_misses": True})


@pytest.mark.parametrize("shape", [(5003, 3), (3001, 29), (301, 387), (11, 9001)], ids=str)
@pytest.mark.parametrize("producer", ["Identity(x)", "Concat<axis=1>(x, x)"])
def test_row_is_independent_of_its_index_and_the_thread_count(shape, producer):
    """Concat yields an intermediate tensor, which the kernel overwrites."""
    program = f"t = {producer} y = LpNormalization(t)"
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    rows, expected = run_program(f"y = {producer}", x).astype(np.float64), run_program(program, x)
    np.testing.assert_allclose(expected, rows / np.linalg.norm(rows, axis=1, keepdims=True), rtol=1e-6)
    np.testing.assert_array_equal(run_program(program, x[::-1].copy(), thread_count=2)[::-1], expected)


@pytest.mark.parametrize("form", FORMS)
def test_extreme_rows(form):
    scales = np.float32([0, 1e-44, 1e-30, 1e-15, 1, 1e18, 1e30, np.inf, np.nan])
    x = scales[:, None] * np.float32([1, -2, 3, 4, -5])
    model = testing.parse(make_graph(FORMS[form]), opset=18).model
    np.testing.assert_allclose(run_program(FORMS[form], x), run_onnxruntime(model, {"x": x})[0], rtol=1e-6)


@pytest.mark.parametrize("form", ["division", "expand", "operator"])
@pytest.mark.parametrize(("consumer", "expected"), [("Floor", 1), ("Acos", 0)])
def test_division_stays_exact_before_a_sensitive_consumer(form, consumer, expected):
    x = np.eye(3, 5, dtype=np.float32) * 41  # 41 * (1 / 41) < 1
    y = run_program(f"{FORMS[form].replace('y =', 'z =')} y = {consumer}(z)", x)
    np.testing.assert_array_equal(y.diagonal(), expected)


def test_division_by_a_subnormal_sum_stays_finite():
    x = np.float32([[1, 3, 4]]) * np.float32(2**-140)
    np.testing.assert_array_equal(run_program("g = ReduceL1(x, last) y = Div(x, g)", x), [[0.125, 0.375, 0.5]])


def test_unsqueeze_of_another_axis_is_declined():
    text = make_graph("g = ReduceL2<keepdims=0>(x, last) y = Unsqueeze(g, first)")
    testing.assert_declines(text, "must restore the reduced axes", **SETTINGS)
