"""Sequences, float64 and integer matmuls run natively, and agree with ONNX Runtime or NumPy."""

import math

import numpy as np
import onnx
import pytest
from oracle import run_onnxruntime

import opweld


def create_native_session(text):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g {text}')
    session = opweld.InferenceSession(model, opweld.SessionOptions(pass_set="none"))
    assert all(step.native for step in session.explain().steps)
    return model, session


def run_graph(text, **feeds):
    return create_native_session(text)[1].run(None, feeds)


def assert_matches_ort(text, **feeds):
    model, session = create_native_session(text)
    np.testing.assert_equal(session.run(None, feeds), run_onnxruntime(model, feeds))


FUNCTIONS = {
    **{
        op: getattr(np, op.lower())
        for op in "Ceil Cos Cosh Exp Floor Log Reciprocal Round Sin Sinh Sqrt Tan Tanh".split()
    },
    **{op: getattr(np, "arc" + op[1:]) for op in ("Acos", "Asin", "Atan")},
    "Erf": np.vectorize(math.erf),
    "Relu": lambda x: np.maximum(x, 0),
    "Sigmoid": lambda x: np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x))),
    "Softplus": lambda x: np.logaddexp(x, 0),
}


@pytest.mark.parametrize("op", FUNCTIONS)
def test_functions_of_float64(op):
    samples = np.random.default_rng(0).standard_normal((5, 200)) * [[1e-200], [1e-3], [1], [10], [300]]
    x = np.array([*samples.flat, 0, 2.5, 709.7, -744, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        expected = FUNCTIONS[op](x)
    np.testing.assert_allclose(run_graph(f"(double[n] x) => (y) {{ y = {op}(x) }}", x=x)[0], expected, 1e-15, 1e-323)


@pytest.mark.parametrize(("name", "dtype"), [("double", float), ("int64", np.int64), ("int32", np.int32)])
def test_matmul(name, dtype):
    _, session = create_native_session(f"({name}[] a, {name}[] b) => (y) {{ y = MatMul(a, b) }}")
    shapes = [((3, 45, 150), (150, 70)), ((2, 1, 5, 7), (3, 7, 64)), ((7,), (2, 7, 3)), ((5, 7), (7,)), ((7,), (7,))]
    shapes += [((rows, 530), (530, columns)) for rows in (4, 29) for columns in (3, 4, 13, 128, 263)]
    rng = np.random.default_rng(0)
    for pair in [*shapes, ((3, 0), (0, 2)), ((0, 3), (3, 2))]:
        a, b = (rng.integers(-99, 99, shape).astype(dtype) for shape in pair)
        for order in "CF":
            feeds = {"a": np.asarray(a, order=order), "b": np.asarray(b, order=order)}
            np.testing.assert_array_equal(session.run(None, feeds)[0], a @ b, strict=True)


@pytest.mark.parametrize("op", ["ReduceL1", "ReduceSumSquare"])
@pytest.mark.parametrize(("name", "dtype"), [("double", float), ("int32", np.int32)])
@pytest.mark.parametrize("axis", [0, 1])
def test_sums_of_magnitudes_and_squares(op, name, dtype, axis):
    x = np.arange(-17, 18, dtype=dtype).reshape(5, 7)
    assert_matches_ort(f"({name}[5,7] x) => (y) <int64[1] a = {{{axis}}}> {{ y = {op}(x, a) }}", x=x)


def test_max_pool_of_float64():
    assert_matches_ort(
        "(double[2,3,7] x) => (y) { y = MaxPool<kernel_shape=[3]>(x) }", x=np.sin(np.arange(42.0)).reshape(2, 3, 7)
    )


ROWS = np.arange(35, dtype=np.float32).reshape(5, 7)
CONSTANTS = "<int64 two = {2}, int64 back = {-1}, int64[3] parts = {3, 0, 4}>"


def test_a_loop_appends_to_a_sequence():
    body = """step(int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t)
        { d = Identity(c) row = SequenceAt(rows, i) t = SequenceInsert(s, row) }"""
    nodes = f"""rows = SplitToSequence<keepdims=0>(x) n = SequenceLength(rows) e = SequenceEmpty()
        all = Loop<body = {body}>(n, go, e) y = ConcatFromSequence<axis=-1, new_axis=1>(all) none = SequenceLength(e)"""
    assert_matches_ort(f"(float[k,7] x, bool go) => (y, none) {{ {nodes} }}", x=ROWS, go=np.array(True))


@pytest.mark.parametrize(
    "nodes",
    [
        "y = SplitToSequence(x, two)",
        "y = SplitToSequence<axis=-1>(x, parts)",
        "y = SequenceInsert(s, x, back)",
        "y = SequenceInsert(s, x, two)",
        "y = SequenceErase(s)",
        "t = SequenceConstruct(x, x, x) y = SequenceErase(t, two)",
        "y = ConcatFromSequence<axis=0>(s)",
    ],
)
def test_sequences_as_inputs_and_outputs(nodes):
    text = f"(float[5,7] x, seq(float[n,7]) s) => (y, last) {CONSTANTS} {{ {nodes} last = SequenceAt(s, back) }}"
    assert_matches_ort(text, x=ROWS, s=[ROWS[:2], -ROWS[::2]])


def test_sequence_index_out_of_range():
    with pytest.raises(opweld.RunError, match="index 2 is out of range"):
        run_graph(f"(seq(float[n,7]) s) => (y) {CONSTANTS} {{ y = SequenceAt(s, two) }}", s=[ROWS])


def test_multinomial_distribution():
    probabilities = np.array([[0.1, 0, 0.2, 0.7], [0, 1, 0, 0]])
    with np.errstate(divide="ignore"):
        logits = np.float32(np.log(probabilities) + 50)
    (y,) = run_graph("(float[2,4] x) => (y) { y = Multinomial<sample_size=4000, seed=1.0>(x) }", x=logits)
    frequencies = np.array([np.bincount(row, minlength=4) for row in y]) / 4000
    assert y.dtype == np.int32
    np.testing.assert_allclose(frequencies, probabilities, rtol=0.15)
