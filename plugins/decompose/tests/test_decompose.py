"""Each formula leaves only native steps, and agrees with ONNX Runtime or onnx.reference."""

import numpy as np
import pytest
from onnx import load_from_string
from onnx.reference import ReferenceEvaluator
from oracle import run_onnxruntime

import opweld
from opweld.testing import assert_declines, assert_equivalent, parse


def run_reference(model, feeds):
    return ReferenceEvaluator(load_from_string(model)).run(None, feeds)


def assert_decomposes(text, oracle=run_onnxruntime, opset=20, **settings):
    report = assert_equivalent(text, opset=opset, oracle=oracle, **settings)
    assert any(item.applied for item in report.passes if item.plugin == "decompose")
    assert all(step.native for step in report.steps), str(report)


FLOAT64_SIGNATURE = (
    "(double[n,3,m] x, double[3] S, double[5,7] W, double[n,7] a, double[5] C) => (y) <int64[1] one = {1}>"
)


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gemm<transB=1, alpha=0.5, beta=2.0>(a, W, C)",
        "y = Gemm<transA=1>(a, a)",
        *(f"y = {op}<axis=1>(x)" for op in ("Softmax", "LogSoftmax", "LpNormalization")),
        "y = LpNormalization<p=1>(x)",
        "v = Abs(S) y = BatchNormalization(x, S, S, S, v)",
        "t = Transpose<perm=[0,2,1]>(x) y = LayerNormalization(t, S, S)",
        *(
            f"p = Abs(x) y = Reduce{kind}<keepdims={keepdims}>(p, one)"
            for kind in ("L2", "LogSum", "LogSumExp")
            for keepdims in (0, 1)
        ),
        "y = Sum(x, x, x)",
        "y = Pow(x, one)",
    ],
)
def test_float64(nodes):
    assert_decomposes(f"{FLOAT64_SIGNATURE} {{ {nodes} }}", tolerance=1e-12)


@pytest.mark.parametrize(
    "call",
    [
        "Gelu(x)",
        'Gelu<approximate="tanh">(x)',
        "Elu<alpha=0.5>(x)",
        "Selu(x)",
        "LeakyRelu(x)",
        "PRelu(a, a)",
        "Mean(x, x, x)",
    ],
)
def test_float64_that_onnx_runtime_lacks(call):
    assert_decomposes(f"{FLOAT64_SIGNATURE} {{ y = {call} }}", run_reference, tolerance=1e-7)


def test_layer_norm_with_statistics_outputs():
    assert_decomposes("(float[n,3,5] x, float[3,5] S) => (y, m, d) { y, m, d = LayerNormalization<axis=1>(x, S) }")


@pytest.mark.parametrize(
    "call",
    [
        "Hardmax<axis=1>(x)",
        "Hardmax(x)",
        "GlobalLpPool<p=3>(x)",
        "LpPool<kernel_shape=[2,3], strides=[1,2], pads=[1,0,0,2]>(x)",
        'LpPool<kernel_shape=[3,2], p=1, auto_pad="SAME_UPPER">(x)',
        "MeanVarianceNormalization(x)",
        "Shrink<bias=0.25, lambd=0.75>(x)",
        "EyeLike<k=1, dtype=7>(m)",
        "Relu(i)",
        "ReverseSequence<time_axis=1, batch_axis=0>(x, two)",
        "ReverseSequence(x, three)",
    ],
)
def test_rare_operators(call):
    constants = "int64[2] two = {3, 1}, int64[3] three = {2, 1, 2}"
    text = f"(float[2,3,5,7] x, float[n,k] m, int32[3] i) => (y) <{constants}> {{ y = {call} }}"
    assert_decomposes(text, values={"i": [-2, 0, 5]})


@pytest.mark.parametrize("op", ["Sum", "Mean", "Max", "Min"])
def test_many_inputs(op):
    names = [f"x{index}" for index in range(31)]
    assert_decomposes(
        f"({', '.join(f'float[n,3] {name}' for name in names)}) => (y) {{ y = {op}({', '.join(names)}) }}"
    )


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("size", [[2, 3, 5, 7], [2, 3, 4, 5, 7]])
def test_affine_grid(size, aligned):
    inputs = f"float[2,{len(size) - 2},{len(size) - 1}] theta, int64[{len(size)}] size"
    assert_decomposes(
        f"({inputs}) => (y) {{ y = AffineGrid<align_corners={aligned}>(theta, size) }}", values={"size": size}
    )


@pytest.mark.parametrize(
    ("components", "call"),
    [
        (1, "DFT(x)"),
        (1, "DFT<onesided=1>(x, odd, one)"),
        (2, "DFT(x, odd)"),
        (2, "DFT<inverse=1>(x, , one)"),
        (2, "DFT<inverse=1, onesided=1>(x)"),
        (2, "DFT<inverse=1, onesided=1>(x, odd, one)"),
    ],
)
def test_fourier_transforms(components, call):
    """ONNX Runtime does not drop the bins that exceed a short real output's length, as NumPy and PyTorch do."""
    text = f"(float[n,40,50,{components}] x) => (y) <int64 odd = {{45}}, int64 one = {{1}}> {{ y = {call} }}"
    assert_decomposes(text, run_reference if "inverse=1, onesided=1>(x, odd" in call else run_onnxruntime)


def test_bernoulli_distribution():
    session = opweld.InferenceSession(parse("(float[n,3] p) => (y) { y = Bernoulli<seed=1.0, dtype=7>(p) }").model)
    (y,) = session.run(None, {"p": np.tile(np.float32([0, 0.25, 1]), (4000, 1))})
    assert y.dtype == np.int64
    assert all(step.native for step in session.explain().steps)
    assert y.mean(axis=0).tolist() == [0, pytest.approx(0.25, abs=0.03), 1]


def test_dropout_draws_a_new_mask_for_each_request_in_training_only():
    text = "(float[n] x, bool on) => (y, m) <float ratio = {0.75}> { y, m = Dropout<seed=1>(x, ratio, on) }"
    session, x = opweld.InferenceSession(parse(text).model), np.ones(4000, np.float32)
    (y, mask), (_, second_mask), (inference_y, inference_mask) = (
        session.run(None, {"x": x, "on": np.array(on)}) for on in (True, True, False)
    )
    assert (y == 4 * mask).all()
    assert mask.mean() == pytest.approx(0.25, abs=0.03)
    assert (mask != second_mask).any()
    assert inference_mask.all()
    assert (inference_y == x).all()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (
            "(float[1,2,5] x) => (y) { y = LpPool<kernel_shape=[2], strides=[2], ceil_mode=1>(x) }",
            "ceil_mode must be 0; got 1",
        ),
        ("(float[2,n,1] x) => (y) { y = DFT(x) }", "length is not constant"),
        ("(float[1,2049,1] x) => (y) { y = DFT(x) }", "not 16 to 2048"),
        (
            "(double[2,3] x, float[3] S) => (y) { y = BatchNormalization(x, S, S, S, S) }",
            "must be float64; got float32",
        ),
    ],
)
def test_refusals(text, reason):
    assert_declines(text, reason, opset=20, values={"S": [1, 2, 3]} if "S" in text else {})


@pytest.mark.parametrize(
    "nodes",
    [
        "y = SwiGLU<alpha=1.5>(x, x)",
        'y = GeGLU<approximate="tanh">(x, x)',
        "y, z = CausalConvWithState(x, W)",
        'z, y = CausalConvWithState<activation="silu", dilation=2>(x, W, B, past)',
        'y, z = CausalConvWithState<activation="silu", dilation=2>(x, W, B, past)',
        "y = TensorScatter<axis=2>(past, x)",
        'y = TensorScatter<axis=-1, mode="circular">(past, x, starts)',
    ],
)
def test_layers_of_language_models(nodes):
    inputs = "float[n,7,t] x, float[7,1,4] W, float[7] B, float[n,7,6] past, int64[n] starts"
    starts = {"starts": lambda rng, shape: rng.integers(0, 20, shape)}
    assert_decomposes(
        f"({inputs}) => (y) {{ {nodes} }}", run_reference, 29, sizes=[{"n": 1, "t": 1}, {"n": 2, "t": 5}], values=starts
    )


@pytest.mark.parametrize(("op", "exact"), [("Log1p", np.log1p), ("Expm1", np.expm1)])
@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_log1p_and_expm1_are_accurate_near_zero(op, exact, name, dtype):
    session = opweld.InferenceSession(
        parse(f"({name}[n] x) => (y) {{ y = {op}(x) }}", opset=29).model.SerializeToString()
    )
    sizes = np.geomspace(1e-30, 80, 400)
    x = np.concatenate([sizes, -sizes, [0, -1, np.inf, -np.inf, np.nan]]).astype(dtype)
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(session.run(None, {"x": x})[0], exact(x), rtol=8 * np.finfo(dtype).eps)
    assert all(step.native for step in session.explain().steps)


@pytest.mark.parametrize(("scale", "zero", "step_count"), [(3e-4, 7, 3), (7e-4, 7, 5), (3e-4, 30000, 5)])
def test_16_bit_pair_is_removed_only_if_it_repeats_the_parameters(scale, zero, step_count):
    text = f"""(float[n,m] x) => (y)
        <float s = {{0.0003}}, int16 z = {{7}}, float s2 = {{{scale}}}, int16 z2 = {{{zero}}}> {{
        q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z) t = Transpose(d)
        q2 = QuantizeLinear(t, s2, z2) y = DequantizeLinear(q2, s2, z2) }}"""
    model, feeds = parse(text, opset=21).model, {"x": np.linspace(-11, 11, 37 * 61, dtype=np.float32).reshape(37, 61)}
    session = opweld.InferenceSession(model)
    np.testing.assert_equal(session.run(None, feeds), run_reference(model.SerializeToString(), feeds))
    assert len(session.explain().steps) == step_count


@pytest.mark.parametrize(
    ("base", "exponent"),
    [("float", "int64"), ("float", "double"), ("double", "int32"), ("int64", "float"), ("int32", "int64")],
)
def test_pow_with_mixed_dtypes(base, exponent):
    values = {"x": lambda rng, shape: rng.integers(-6, 7, shape), "e": lambda rng, shape: rng.integers(0, 7, shape)}
    assert_decomposes(f"({base}[n,5] x, {exponent}[5] e) => (y) {{ y = Pow(x, e) }}", values=values)
