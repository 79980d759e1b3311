"""Non-standard operators that exporters and weight quantizers emit, against ONNX Runtime."""

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
from opweld.testing import assert_equivalent, parse


def assert_matches_oracle(inputs, call, outputs="y", native=True, **settings):
    report = assert_equivalent(
        f"({inputs}) => ({outputs}) {{ {outputs} = {call} }}", oracle=run_onnxruntime, **settings
    )
    assert all(step.native for step in report.steps) == native, str(report)
    return report


def sample_uniform(low, high):
    return lambda rng, shape: rng.uniform(low, high, shape)


@pytest.mark.parametrize(
    "call",
    [
        "Affine<alpha=0.5, beta=2.0>(x)",
        "ImageScaler<scale=0.25, bias=[1.0, -2.0, 3.0]>(x)",
        "Crop<border=[1,2,3,0]>(x)",
        "Crop<border=[1,2,0,0], scale=[2,4]>(x)",
        "DynamicSlice(x, starts, ends)",
        "DynamicSlice(x, starts, ends, axes)",
        "ParametricSoftplus<alpha=0.5, beta=2.0>(x)",
        "Scale<scale=3.0>(x)",
        "ScaledTanh<alpha=0.5, beta=2.0>(x)",
    ],
)
def test_experimental_operators(call):
    inputs = "float[n,3,5,7] x, int64[2] starts, int64[2] ends, int64[2] axes"
    assert_matches_oracle(inputs, call, opset=8, values={"starts": [0, 1], "ends": [9, -1], "axes": [3, 2]})


@pytest.mark.parametrize(
    ("inputs", "call", "values"),
    [
        ("float[n,5] a, float[7,5] B", 'CDist<metric="euclidean">(a, B)', {}),
        ("double[n,5] a, double[m,5] b", 'CDist<metric="sqeuclidean">(a, b)', {}),
        ("float[n,5] x, int32 A", "ExpandDims(x, A)", {"A": -2}),
        ("float[2,3,5] x, int32[n,2] i", "GatherND(x, i)", {}),
        ("float[2,3,5,7] x, float[2,4,6,2] g", 'GridSample<mode="bilinear", padding_mode="border">(x, g)', {}),
        ("float[3,5] x, int64[4] P", 'Pad<mode="edge">(x, P)', {"P": [1, 0, 2, 3]}),
        ("int32 a, int32 b", "Range(a, b)", {"a": 2, "b": 7}),
        ("float[2,3,5] x, int64 k", "Trilu<upper=0>(x, k)", {}),
        ("uint8[2,5,7,3] x", "NhwcMaxPool<kernel_shape=[2,3], strides=[2,1]>(x)", {}),
    ],
)
def test_operators_with_standard_equivalents(inputs, call, values):
    assert_matches_oracle(inputs, f"com.microsoft.{call}", values=values)


def test_inverse_runs_in_python():
    assert_matches_oracle("float[n,4,4] x", "com.microsoft.Inverse(x)", native=False, tolerance=1e-3)


def test_unique():
    assert_matches_oracle("float[6] x", "com.microsoft.Unique(x)", "y, i, c", values={"x": [2, 1, 1, 3, 2, 1]})


@pytest.mark.parametrize("mode", ["bilinear", "nearest"])
@pytest.mark.parametrize("size", [[4, 6], [1, 3]])
def test_crop_and_resize(mode, size):
    call = f'com.microsoft.CropAndResize<mode="{mode}", extrapolation_value=9.0>(x, r, i, S)'
    assert_matches_oracle(
        "float[2,3,5,7] x, float[n,4] r, int32[n] i, int32[2] S",
        call,
        values={"r": sample_uniform(-0.2, 1.2), "S": size},
    )


@pytest.mark.parametrize(
    "call",
    [
        "QLinearConv<channels_last=1, pads=[1,0,1,0]>(x, S, Z, W, T, Z, S, Z)",
        "QLinearGlobalAveragePool<channels_last=1>(x, S, Z, S, Z)",
        "QLinearAveragePool<channels_last=1, kernel_shape=[3,3]>(x, S, Z, S, Z)",
    ],
)
def test_quantized_channels_last_layers(call):
    inputs = "uint8[2,5,7,3] x, float S, float T, uint8 Z, uint8[4,3,3,2] W"
    assert_matches_oracle(inputs, f"com.microsoft.{call}", values={"S": 0.03, "T": 0.00123, "Z": 120})


@pytest.mark.parametrize("quant_type", [0, 1])
def test_bitsandbytes_weights(quant_type):
    call = f"com.microsoft.MatMulBnb4<K=21, N=5, block_size=16, quant_type={quant_type}>(x, W, S)"
    assert_matches_oracle("float[n,m,21] x, uint8[53] W, float[7] S", call, tolerance=1e-6)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", ["", ", Z"])
def test_gather_block_quantized_uint8(bits, zeros):
    inputs = f"uint8[7,{6 * bits}] W, int64[n,m] i, float[7,3] S, uint8[7,{-(-3 * bits // 8)}] Z"
    call = f"com.microsoft.GatherBlockQuantized<bits={bits}, block_size=16>(W, i, S{zeros})"
    assert_matches_oracle(inputs, call, values={"i": sample_uniform(-7, 7)})


@pytest.mark.parametrize("dtype", ["int4", "uint4"])
@pytest.mark.parametrize(("axis", "quantize_axis", "blocks"), [(0, 1, "20,3"), (1, 0, "2,40"), (0, 0, "2,40")])
def test_gather_block_quantized_int4(dtype, axis, quantize_axis, blocks):
    inputs = f"{dtype}[20,40] W, int32[n] i, float[{blocks}] S, {dtype}[{blocks}] Z"
    axes = f"gather_axis={axis}, quantize_axis={quantize_axis}"
    call = f"com.microsoft.GatherBlockQuantized<block_size=16, {axes}>(W, i, S, Z)"
    quantized = dict.fromkeys("WZ", lambda rng, shape: rng.integers(0, 8, shape))
    assert_matches_oracle(inputs, call, opset=21, values={"i": sample_uniform(-20, 20)} | quantized)


def build_quantized_lstm(direction, scales, optional_inputs):
    count = 1 + (direction == "bidirectional")
    inputs = f"""float[6,3,5] x, int8[{count},5,28] W, int8[{count},7,28] R, float[{count},56] B, int32[3] lengths,
        float[{count},3,7] h, float[{count},21] P, float[{count}{scales}] S, int8[{count}{scales}] Z"""
    operands = f"x, W, R, {optional_inputs}, S, Z, S, Z"
    call = f'com.microsoft.DynamicQuantizeLSTM<hidden_size=7, direction="{direction}">({operands})'
    values = {
        "W": sample_uniform(-60, 60),
        "R": sample_uniform(-60, 60),
        "S": sample_uniform(0.005, 0.01),
        "Z": sample_uniform(0, 0),
    }
    return inputs, call, values | {"lengths": [6, 0, 4]}


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("scales", "optional_inputs"), [("", ", , , , "), (",28", "B, , h, h, P")])
def test_dynamic_quantize_lstm(direction, scales, optional_inputs):
    inputs, call, values = build_quantized_lstm(direction, scales, optional_inputs)
    report = assert_matches_oracle(inputs, call, "y, last_h, last_c", values=values)
    assert "quantized_state_lstm" in [step.kernel for step in report.steps]


def test_saved_quantized_lstm_matches_its_definition(tmp_path):
    inputs, call, values = build_quantized_lstm("bidirectional", "", "B, lengths, h, h, ")
    case = parse(f"({inputs}) => (y, a, b) {{ y, a, b = {call} }}", values=values)
    (feeds,) = case.requests
    opweld.optimize(case.model.SerializeToString(), tmp_path / "saved.onnx")
    fused = opweld.InferenceSession(tmp_path / "saved.onnx").run(None, feeds)
    for actual, decomposed, expected in zip(
        fused, run_onnxruntime(tmp_path / "saved.onnx", feeds), run_onnxruntime(case.model, feeds), strict=True
    ):
        np.testing.assert_allclose(actual, decomposed, atol=1e-5)
        np.testing.assert_allclose(actual, expected, atol=0.03)  # ONNX Runtime groups different rows under one scale
