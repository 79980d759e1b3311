"""FC, from MatMul and Gemm to oneDNN."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import run_onnxruntime

from opweld import SessionOptions, testing

ONEDNN = {"options": SessionOptions(pass_set="onednn"), "oracle": run_onnxruntime}
assert_fusion = functools.partial(testing.assert_fuses, **ONEDNN)
assert_refusal = functools.partial(testing.assert_declines, **ONEDNN)


@pytest.mark.parametrize("names", ["w b", "W B", "W b"])
@pytest.mark.parametrize("bias", ["3", "1,3"])
@pytest.mark.parametrize("relu", [False, True])
@pytest.mark.parametrize("order", ["m, {b}", "{b}, m"])
@pytest.mark.onednn
def test_matmul_add_fuses_to_fc(names, bias, relu, order):
    w, b = names.split()
    text = f"""(float[3,2] x, float[2,3] {w}, float[{bias}] {b}) => (float[] y)
        {{ m = MatMul(x, {w}) a = Add({order.format(b=b)}) y = {"Relu" if relu else "Identity"}(a) }}"""
    expected = {"FC": 1, "FC + relu": int(relu), "MatMul": 0, "FusedMatMul": 0, "Add": 0, "Relu": 0}
    assert_fusion(text, expected, ["onednn_fc"], near_misses=order == "m, {b}")


@pytest.mark.parametrize("shape", ["7", "M,7", "B,M,7", "B,3,M,7", "2,B,3,M,7"])
@pytest.mark.onednn
def test_any_rank(shape):
    text = f"(float[{shape}] x, float[7,11] W, float[11] C) => (float[] y) {{ m = MatMul(x, W) y = Add(m, C) }}"
    assert_fusion(text, ["FC"], ["onednn_fc"])


@pytest.mark.parametrize(
    ("node", "post_op"),
    [
        ("y = Relu(a)", "relu"),
        ("y = Gelu(a)", "gelu_erf"),
        ('y = Gelu<approximate="tanh">(a)', "gelu_tanh"),
        ("y = Tanh(a)", "tanh"),
        ("y = Sigmoid(a)", "sigmoid"),
        ("t = Mul(a, high) s = Sigmoid(t) y = Mul(a, s)", "swish"),
        ("y = HardSwish(a)", "hard_swish"),
        ("y = HardSigmoid<alpha=0.3, beta=0.4>(a)", "hard_sigmoid"),
        ("y = LeakyRelu<alpha=0.3>(a)", "leaky_relu"),
        ("y = Clip(a, low, high)", "clip"),
        ("y = Mish(a)", "mish"),
        ("p = Abs(a) y = Sqrt(p)", "abs + sqrt"),
        ("y = Mul(a, high)", "linear"),
        ("t = Tanh(a) s = Add(r, t) y = Sigmoid(s)", "tanh + add + sigmoid"),
    ],
)
@pytest.mark.onednn
def test_post_ops(node, post_op):
    text = f"""(float[B,M,7] x, float[7,11] W, float[11] C, float[B,M,11] r) => (float[] y)
        <float low = {{-0.5}}, float high = {{1.7}}> {{ m = MatMul(x, W) a = Add(m, C) {node} }}"""
    assert_fusion(text, [f"FC + {post_op}"], ["onednn_fc"], opset=20)


@pytest.mark.onednn
def test_trailing_reshape():
    text = """(float[B,M,7] x, float[7,12] W) => (float[] y) <int64[4] s = {0,0,3,4}>
        { m = MatMul(x, W) y = Reshape(m, s) }"""
    assert_fusion(text, ["FC"], ["onednn_fc"])


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.booleans(), st.booleans(), st.sampled_from([1.0, -0.5]), st.sampled_from([0.0, 1.0, 2.0]), st.data())
@pytest.mark.onednn
def test_gemm(transpose_x, transpose_w, alpha, beta, data):
    rows, k, columns = data.draw(st.lists(st.integers(2, 40), min_size=3, max_size=3, unique=True))
    addend = data.draw(st.sampled_from([[columns], [1, columns], [rows, 1], [rows, columns], [1]]))
    x, w = [rows, k][:: -1 if transpose_x else 1], [k, columns][:: -1 if transpose_w else 1]
    text = f"""(float{x} x, float{w} W, float{addend} C) => (float[] y)
        {{ y = Gemm<transA={transpose_x:d}, transB={transpose_w:d}, alpha={alpha}, beta={beta}>(x, W, C) }}"""
    assert_fusion(text, {"FC": 1, "Gemm": 0}, ["onednn_fc"], near_misses=False)


def test_passes_can_be_disabled_separately():
    text = """(float[M,7] x, float[7,11] W, float[11] C) => (float[] y)
        { m = MatMul(x, W) a = Add(m, C) y = Relu(a) }"""
    testing.assert_fuses(
        text,
        ["FC + relu"],
        ["plain_fc"],
        plugins=["fc-enable"],
        oracle=run_onnxruntime,
        options=disable_pass("fc_enable"),
    )
    testing.assert_fuses(
        text, ["MatMul", "Add", "Relu"], plugins=["fc-enable"], oracle=run_onnxruntime, options=disable_pass("fc_fuse")
    )


def disable_pass(name):
    return SessionOptions(disabled_passes=[name])


@pytest.mark.parametrize(
    ("inputs", "nodes", "reason"),
    [
        (
            "float[3,2] x, float[2,1] W, float[1,4] C",
            "m = MatMul(x, W) y = Add(m, C)",
            "may broadcast the matmul output",
        ),
        ("float[4,3,2] x, float[4,2,5] W", "y = MatMul(x, W)", "weights of rank 2; got 3"),
        ("float[3,2] x, float[2,5] W, float[4,3,5] r", "m = MatMul(x, W) y = Mul(m, r)", "may enlarge the result"),
        ("float[3,2] x, float[2,5] W", "m = MatMul(x, W) t = Tanh(m) y = Sub(t, m)", "another consumer"),
    ],
)
def test_refusals(inputs, nodes, reason):
    assert_refusal(f"({inputs}) => (float[] y) {{ {nodes} }}", reason)


def test_other_element_types_still_run():
    assert_refusal("(double[3,2] x, double[2,5] W) => (double[] y) { y = Gemm(x, W) }", "float32; got float64")


@pytest.mark.onednn
def test_empty_weights_do_not_use_onednn():
    text = "(float[3,0] x, float[0,5] W, float[5] C) => (float[] y) { m = MatMul(x, W) y = Add(m, C) }"
    expected = [np.ones((3, 5), np.float32)]
    assert_refusal(text, "the weights are empty", "fc_enable", values={"C": np.ones(5)}, oracle=lambda *_: expected)


@pytest.mark.parametrize("kernel", ["onednn_fc", "plain_fc"])
@pytest.mark.onednn
def test_nan_and_infinity_pass_through_post_ops(kernel):
    text = """(float[4,1] x, float[4,2] r) => (float[] y) <float[1,2] w = {1, 2}>
        { m = MatMul(x, w) a = Add(m, r) p = Relu(a) y = Gelu(p) }"""
    options = SessionOptions(pass_set="onednn", disabled_passes=["onednn_fc"] if kernel == "plain_fc" else [])
    runner = testing.Runner(testing.parse(text, opset=20).model, options=options)
    assert [step.kernel for step in runner.report.steps] == [kernel]
    (y,) = runner.run({"x": np.float32([[np.nan], [np.inf], [-np.inf], [50]]), "r": np.ones((4, 2), np.float32)})
    np.testing.assert_array_equal(y, [[np.nan] * 2, [np.inf] * 2, [0, 0], [51, 101]])
