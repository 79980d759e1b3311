"""NaN and infinity change only the outputs that read them, whatever else shares their SIMD vector."""

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
from opweld.testing import parse

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu Gelu<approximate="tanh">
    HardSigmoid HardSwish IsInf IsNaN LeakyRelu Log Mish Neg Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh
    Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu Cast<to=10> Cast<to=9>""".split()
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Mean Min Mod<fmod=1> Mul Pow PRelu Sub Sum".split()
FLOAT32_ONLY = ("Celu",)
CHAINS = [
    "a = Add(x, z) s = Sin(a) c = Cos(x) y = Mul(s, c)",
    "a = Neg(x) t = Tan(a) y = Max(t, z)",
    "s = Sigmoid(x) m = Mul(x, s) y = Cos(m)",
    "a = Abs(x) p = Pow(a, z) y = Tanh(p)",
    "c = Less(x, z) s = Sin(x) e = Exp(z) y = Where(c, s, e)",
    "l = Constant<value_float=-3e9>() h = Constant<value_float=3e9>() c = Clip(x, l, h) y = Sin(c)",
]
ACTIVATIONS = "Cos Elu Gelu HardSwish Mish Relu Sigmoid Sin Softplus Tan Tanh".split()
ROW_OPERATORS = """Softmax<axis={}> LogSoftmax<axis={}> Hardmax<axis={}> LpNormalization<axis={}> ArgMax<axis={}>
    ArgMin<axis={}>""".split()
REDUCTIONS = "ReduceMax ReduceMin ReduceSum ReduceMean ReduceProd ReduceL1 ReduceL2 ReduceLogSumExp".split()
SHAPE = (61, 37)


def generate_finite(rng, shape, dtype=np.float32):
    """Mixes huge, tiny, subnormal and ordinary values at random."""
    magnitudes = rng.choice([0, 1e-41, 1e-20, 0.3, 1, 5, 90, 1e5, 4e6, 1.7e9, 1e30], shape)
    return (magnitudes * rng.standard_normal(shape)).astype(dtype)


def insert_non_finite(rng, x, mask):
    return np.where(mask, rng.choice([np.nan, np.nan, np.inf, -np.inf], x.shape), x).astype(x.dtype)


def create_session(text, pass_set="default", opset=24):
    return opweld.InferenceSession(parse(text, opset=opset).model, opweld.SessionOptions(1, pass_set))


def assert_elements_are_independent(nodes, dtype):
    type_name = "float" if dtype == np.float32 else "double"
    session = create_session(f"({type_name}[n,m] x, {type_name}[n,m] z) => (y) {{ {nodes} }}")
    rng = np.random.default_rng(0)
    feeds = {name: generate_finite(rng, SHAPE, dtype) for name in "xz"}
    (expected,) = session.run(None, feeds)
    for density in (0.03, 0.3):
        masks = {name: rng.random(SHAPE) < density for name in feeds}
        (actual,) = session.run(None, {name: insert_non_finite(rng, x, masks[name]) for name, x in feeds.items()})
        unchanged = ~(masks["x"] | masks["z"])
        np.testing.assert_array_equal(actual[unchanged], expected[unchanged])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("call", [*(f"{op}(x)" for op in UNARY), *(f"{op}(x, z)" for op in BINARY)])
def test_elementwise_operator(call):
    assert_elements_are_independent(f"y = {call}", np.float32)
    if not call.startswith(FLOAT32_ONLY):
        assert_elements_are_independent(f"y = {call}", np.float64)


@pytest.mark.parametrize("nodes", CHAINS)
def test_fused_chain(nodes):
    assert_elements_are_independent(nodes, np.float32)


@pytest.mark.parametrize("pass_set", ["default", "onednn"])
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        ("MatMul", "float[61,5] x, float[5,37] W, float[61,37] z"),
        ("Conv", "float[2,5,7,9] x, float[37,5,1,1] W, float[2,37,7,9] z"),
    ],
)
def test_post_ops(layer, shapes, activation, pass_set):
    case = parse(f"({shapes}) => (y) {{ p = {layer}(x, W) a = Add(p, z) y = {activation}(a) }}", opset=24)
    session = opweld.InferenceSession(case.model, opweld.SessionOptions(1, pass_set))
    rng, feeds = np.random.default_rng(0), case.requests[0]
    z = generate_finite(rng, feeds["z"].shape)
    mask = rng.random(z.shape) < 0.2
    (expected,) = session.run(None, feeds | {"z": z})
    (actual,) = session.run(None, feeds | {"z": insert_non_finite(rng, z, mask)})
    np.testing.assert_array_equal(actual[~mask], expected[~mask])


@pytest.mark.parametrize(("op", "function"), [("Sin", np.sin), ("Cos", np.cos), ("Tan", np.tan)])
def test_large_angles_beside_nan_match_float64(op, function):
    rng = np.random.default_rng(0)
    x = insert_non_finite(rng, generate_finite(rng, SHAPE), rng.random(SHAPE) < 0.3)
    (actual,) = create_session(f"(float[n,m] x) => (y) {{ y = {op}(x) }}").run(None, {"x": x})
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(actual, function(x.astype(float)), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("length", [3, 37])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("op", [*ROW_OPERATORS, *(name + "<axes=[{}]>" for name in REDUCTIONS)])
def test_rows_are_independent(op, axis, length):
    session = create_session(f"(float[n,m] x) => (y) {{ y = {op.format(axis)}(x) }}", opset=17 - 5 * ("Sum<" in op))
    rng = np.random.default_rng(0)
    x, is_changed_row = generate_finite(rng, (61, length)), rng.random(61) < 0.3
    changed = insert_non_finite(rng, x, is_changed_row[:, None] & (rng.random(x.shape) < 0.4))
    expected, actual = (
        session.run(None, {"x": rows.swapaxes(1, axis).copy()})[0].swapaxes(1, axis) for rows in (x, changed)
    )
    np.testing.assert_array_equal(actual[~is_changed_row], expected[~is_changed_row])


@pytest.mark.parametrize(
    "call",
    [
        "MaxPool<kernel_shape=[3,2]>(x)",
        "AveragePool<kernel_shape=[3,2]>(x)",
        "GlobalMaxPool(x)",
        "GlobalAveragePool(x)",
        "InstanceNormalization(x, Scale, Bias)",
        "LayerNormalization<axis=2>(x, Gain)",
    ],
)
@pytest.mark.parametrize("channels_last", [False, True])
def test_channels_are_independent(call, channels_last):
    inputs = "float[2,37,5,7] x, float[37] Scale, float[37] Bias, float[5,7] Gain"
    case = parse(f"({inputs}) => (y) {{ y = {call} }}", opset=21)
    rng, x = np.random.default_rng(0), case.requests[0]["x"]
    is_changed_channel = rng.random(x.shape[:2]) < 0.3
    changed = insert_non_finite(rng, x, is_changed_channel[..., None, None] & (rng.random(x.shape) < 0.2))
    if channels_last:
        changed = changed.transpose(0, 2, 3, 1).copy().transpose(0, 3, 1, 2)
    (expected,) = run_onnxruntime(case.model, {"x": x})
    (actual,) = opweld.InferenceSession(case.model).run(None, {"x": changed})
    np.testing.assert_allclose(actual[~is_changed_channel], expected[~is_changed_channel], rtol=1e-5, atol=1e-5)


def test_nan_in_an_lstm_state_does_not_change_the_quantization_range():
    text = """(float[1,3,5] x, float[1,3,7] h, int8[1,5,28] W, int8[1,7,28] R, float[1] S, int8[1] Z) => (y)
        { y = com.microsoft.DynamicQuantizeLSTM<hidden_size=7>(x, W, R, , , h, , , S, Z, S, Z) }"""
    weights = dict.fromkeys("WR", lambda rng, shape: rng.integers(-60, 60, shape))
    case = parse(text, values=weights | {"S": [0.01], "Z": [0]})
    session, feeds = opweld.InferenceSession(case.model), case.requests[0]
    feeds["h"][0, 0, :2] = 0, 40  # the first sequence holds the maximum
    (expected,) = run_onnxruntime(case.model, feeds)
    feeds["h"][0, 0, 0] = np.nan
    (actual,) = session.run(None, feeds)
    np.testing.assert_allclose(actual[:, :, 1:], expected[:, :, 1:], atol=1e-5)
