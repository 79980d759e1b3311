"""The graphs that quantizers emit. Weights stay within 7 bits, since the oracle saturates without VNNI."""

import numpy as np
import oracle
import pytest

import opweld
from opweld.testing import assert_declines, assert_fuses, parse


def draw_7_bit(rng, shape):
    return rng.integers(-64, 65, shape)


def draw_scales(rng, shape):
    return rng.uniform(0.001, 0.004, shape)


def draw_powers_of_two(rng, shape):
    """With such scales floats do not round, and so the oracle's results are exact too."""
    return 2.0 ** rng.integers(-9, -6, shape)


def assert_fuses_like_ort(text, ops, kernels=(), **settings):
    return assert_fuses(
        text, ops, kernels, **{"oracle": oracle.run_onnxruntime, "near_misses": False, "opset": 21} | settings
    )


DYNAMIC = """(float[B, T, 40] x, float[B, T, 70] r, int8[40, 70] W, float{scale_shape} S, int8{scale_shape} Z,
    float[70] C) => (float[] y{outputs}) {{
    q, scale, zero = DynamicQuantizeLinear(x)
    sums = MatMulInteger(q, W, zero, Z)
    real = Cast<to = 1>(sums)
    both = Mul(scale, S)
    scaled = Mul(real, both)
    biased = Add(C, scaled)
    active = Gelu(biased)
    y = Add(active, r)
}}"""


@pytest.mark.parametrize("scale_shape", ["", "[70]"])
def test_dynamic_fc(scale_shape):
    assert_fuses_like_ort(
        DYNAMIC.format(scale_shape=scale_shape, outputs=""),
        ["DynamicQuantizeLinear", "QuantizedFC + gelu_erf + add"],
        ["dynamic_quantize", "quantized_fc"],
        values={"W": draw_7_bit, "S": draw_scales},
        near_misses=bool(scale_shape),
    )


def test_declines_when_sums_are_a_graph_output():
    text = DYNAMIC.format(scale_shape="", outputs=", int32[] sums")
    assert_declines(
        text, "is a graph output", values={"W": draw_7_bit, "S": draw_scales}, oracle=oracle.run_onnxruntime, opset=21
    )


def test_dynamic_convolution():
    assert_fuses_like_ort(
        """(float[B, 6, 9, 11] x, uint8[20, 6, 3, 3] W, float S, uint8 Z, float[1, 20, 1, 1] C) => (float[] y) {
            q, scale, zero = DynamicQuantizeLinear(x)
            sums = ConvInteger<pads = [1, 1, 1, 1]>(q, W, zero, Z)
            real = Cast<to = 1>(sums)
            both = Mul(scale, S)
            scaled = Mul(real, both)
            biased = Add(scaled, C)
            y = HardSwish(biased)
        }""",
        ["DynamicQuantizeLinear", "QuantizedConv + hard_swish"],
        values={"S": draw_scales},
    )


@pytest.mark.parametrize("fill", [None, 0, 3, -3])
def test_dynamic_quantization_is_exact(fill):
    assert_fuses_like_ort(
        "(float[M, N] x) => (uint8[] q, float scale, uint8 zero) { q, scale, zero = DynamicQuantizeLinear(x) }",
        ["DynamicQuantizeLinear"],
        ["dynamic_quantize"],
        values={} if fill is None else {"x": lambda _, shape: np.full(shape, fill)},
        sizes=[{"M": 1, "N": 3}, {"M": 301, "N": 157}],
        tolerance=0,
    )


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(("scale_shape", "axis"), [("", 1), ("[5]", 1), ("[19]", -1)])
def test_conversions_are_exact(dtype, scale_shape, axis):
    assert_fuses_like_ort(
        f"""(float[B, 5, 19] x, float{scale_shape} s, {dtype}{scale_shape} z) => ({dtype}[] q, float[] y) {{
            q = QuantizeLinear<axis = {axis}>(x, s, z)
            y = DequantizeLinear<axis = {axis}>(q, s, z)
        }}""",
        ["QuantizeLinear", "DequantizeLinear"],
        ["quantize", "dequantize"],
        values={"x": lambda rng, shape: rng.integers(-600, 600, shape) / 256, "s": draw_powers_of_two},
        tolerance=0,
    )


def format_qdq(name, source, scale, zero):
    return f"{name}_q = QuantizeLinear({source}, {scale}, {zero}) {name} = DequantizeLinear({name}_q, {scale}, {zero})"


def make_static_values(channels):
    weight_scales = draw_powers_of_two(np.random.default_rng(1), channels)
    values = {"W": draw_7_bit, "S": weight_scales, "C": lambda rng, shape: rng.integers(-999, 999, shape)}
    return values | {"XS": 1 / 32, "CS": weight_scales / 32, "YS": 1 / 8}


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize(("activation", "label"), [("Identity", ""), ("Relu", " + relu")])
@pytest.mark.parametrize("channels", [21, 64])
def test_residual_block(dtype, activation, label, channels):
    assert_fuses_like_ort(
        f"""(float[B, {channels}, 7, 9] x, int8[{channels}, {channels}, 3, 3] W, float[{channels}] S,
             int32[{channels}] C, float[{channels}] CS, float XS, float YS, float TS, {dtype} XZ, {dtype} YZ)
            => (float[] y) {{
            {format_qdq("a", "x", "XS", "XZ")}
            w = DequantizeLinear<axis = 0>(W, S)
            c = DequantizeLinear<axis = 0>(C, CS)
            conv = Conv<pads = [1, 1, 1, 1]>(a, w, c)
            active = {activation}(conv)
            {format_qdq("b", "active", "YS", "YZ")}
            sum = Add(a, b)
            {format_qdq("d", "sum", "TS", "XZ")}
            pooled = MaxPool<kernel_shape = [2, 2]>(d)
            {format_qdq("y", "pooled", "TS", "XZ")}
        }}""",
        ["QuantizeLinear", "QuantizedConv" + label, "MaxPool", "DequantizeLinear"],
        ["quantized_convolution"],
        values=make_static_values(channels) | {"TS": 1 / 16, "XZ": 100, "YZ": 31},
        tolerance=0,
    )


GEMM = """(float[M, 33] x, int8[18, 33] W, float[{count}] S, int32[18] C, float[18] CS, float XS, float YS, int8 Z)
    => (int8[] y) {{
    q = QuantizeLinear(x, XS, Z)
    a = DequantizeLinear(q, XS, Z)
    w = DequantizeLinear<axis = {axis}>(W, S)
    c = DequantizeLinear<axis = 0>(C, CS)
    product = Gemm<transB = 1, alpha = {alpha}>(a, w, c)
    active = Relu(product)
    y = QuantizeLinear(active, YS, Z)
}}"""


@pytest.mark.parametrize("bias_scale", [{}, {"CS": draw_powers_of_two}])
@pytest.mark.parametrize(("zero", "label"), [(-128, "QuantizedFC"), (-5, "QuantizedFC + relu")])
def test_gemm(bias_scale, zero, label):
    values = make_static_values(18) | {"Z": zero} | bias_scale
    report = assert_fuses_like_ort(
        GEMM.format(count=18, axis=0, alpha=1.0), ["QuantizeLinear", "QuantizedFC"], values=values, tolerance=0
    )
    assert report.steps[-1].label == label


@pytest.mark.parametrize(
    ("count", "axis", "alpha", "reason"),
    [(33, 1, 1.0, "not along the output channels"), (18, 0, 2.0, "alpha and beta must be 1; got 2.0")],
)
def test_gemm_refusals(count, axis, alpha, reason):
    values = make_static_values(18) | {"S": draw_powers_of_two}
    assert_declines(
        GEMM.format(count=count, axis=axis, alpha=alpha), reason, values=values, oracle=oracle.run_onnxruntime
    )


def test_transposed_weights_with_a_float_result():
    assert_fuses_like_ort(
        """(uint8[B, T, 33] x, int8[18, 33] W, float[18] S, float s, uint8 z, float[18] C) => (float[] y) {
            a = DequantizeLinear(x, s, z)
            w = DequantizeLinear<axis = 0>(W, S)
            t = Transpose(w)
            product = MatMul(a, t)
            y = Add(product, C)
        }""",
        ["QuantizedFC"],
        values={"W": draw_7_bit, "S": draw_scales, "s": draw_scales},
    )


@pytest.mark.parametrize(("weights", "ops"), [("W", ["QuantizedFC"]), ("w", {"MatMulInteger": 1})])
def test_qlinear_matmul(weights, ops):
    assert_fuses_like_ort(
        f"""(uint8[B, T, 33] x, float XS, uint8 XZ, int8[33, 18] {weights}, float[18] S, int8[18] Z, float YS, uint8 YZ)
            => (uint8[] y) {{ y = QLinearMatMul(x, XS, XZ, {weights}, S, Z, YS, YZ) }}""",
        ops,
        values={weights: draw_7_bit, "Z": draw_7_bit, "S": draw_powers_of_two, "XS": 1 / 32, "YS": 1 / 8},
        tolerance=0,
    )


@pytest.mark.parametrize(("group", "input_channels"), [(1, 20), (20, 1)])
def test_qlinear_conv(group, input_channels):
    assert_fuses_like_ort(
        f"""(uint8[B, 20, 8, 9] x, float XS, uint8 XZ, int8[20, {input_channels}, 3, 2] W, float[20] S, int8[20] Z,
             float YS, uint8 YZ, int32[20] C) => (uint8[] y)
            {{ y = QLinearConv<group = {group}, pads = [1, 0, 1, 1]>(x, XS, XZ, W, S, Z, YS, YZ, C) }}""",
        ["QuantizedConv"],
        values={"W": draw_7_bit, "Z": np.zeros(20), "S": draw_scales, "XS": 0.03, "YS": 0.11, "XZ": 120, "YZ": 99},
        tolerance=0,
    )


@pytest.mark.parametrize(("scale_shape", "axis"), [("", 1), ("[12]", 1), ("[50]", 0)])
def test_tables_stay_quantized(scale_shape, axis):
    report = assert_fuses_like_ort(
        f"""(int64[B, T] ids, int8[50, 12] W, float{scale_shape} S, int8{scale_shape} Z) => (float[] y) {{
            table = DequantizeLinear<axis = {axis}>(W, S, Z)
            y = Gather(table, ids)
        }}""",
        {"DequantizeLinear": 1},
        ["dequantize"],
        values={"ids": lambda rng, shape: rng.integers(-50, 50, shape)},
    )
    assert report.steps[0].op == "Gather"


@pytest.mark.parametrize(
    ("scale_shape", "attributes"), [("[18]", "axis = 1"), ("[3, 18]", "axis = 0, block_size = 16")]
)
def test_weights_of_a_float_layer_are_dequantized_once(scale_shape, attributes):
    assert_fuses_like_ort(
        f"""(float[M, 33] x, uint8[33, 18] W, float{scale_shape} S, uint8{scale_shape} Z) => (float[] y) {{
            w = DequantizeLinear<{attributes}>(W, S, Z)
            y = MatMul(x, w)
        }}""",
        ["FC"],
    )


def test_a_saved_convolution_with_zero_points_per_channel_runs_on_onnxruntime(tmp_path):
    text = """(uint8[2,3,5,7] x, int8[4,3,2,2] W) => (float[2,4,4,6] y) <float scale = {0.02}, uint8 zero = {7},
        float[4] scales = {0.01,0.02,0.03,0.04}, int8[4] zeros = {0,0,0,0}>
        { a = DequantizeLinear(x, scale, zero) w = DequantizeLinear<axis=0>(W, scales, zeros) y = Conv(a, w) }"""
    case = parse(text, values={"W": lambda rng, shape: rng.integers(-60, 60, shape)})
    opweld.optimize(case.model, tmp_path / "fused.onnx")
    (saved,), (source,) = (
        oracle.run_onnxruntime(model, case.requests[0]) for model in (str(tmp_path / "fused.onnx"), case.model)
    )
    np.testing.assert_allclose(saved, source, atol=1e-4)
