"""Integer results must be equal to NumPy's, whichever instructions the CPU has."""

import os
import subprocess
import sys

import numpy as np
import onnx.reference
import oracle
import pytest

import opweld
import opweld_native
from opweld.testing import Runner, assert_declines, assert_fuses, parse

BYTE_TYPES = ["uint8", "int8"]


def run_reference(model, feeds):
    return onnx.reference.ReferenceEvaluator(model).run(None, feeds)


def assert_exact(text, ops, kernels, **settings):
    assert_fuses(text, ops, kernels, oracle=run_reference, tolerance=0, opset=21, near_misses=False, **settings)


@pytest.mark.parametrize("x_type", BYTE_TYPES)
@pytest.mark.parametrize("w_type", BYTE_TYPES)
@pytest.mark.parametrize(
    ("input_channels", "columns", "zeros"), [(1, 1, ""), (37, 83, "[83]"), (64, 128, ""), (130, 17, "[17]")]
)
def test_fc(x_type, w_type, input_channels, columns, zeros):
    assert_exact(
        f"""({x_type}[B, T, {input_channels}] x, {x_type} zero, {w_type}[{input_channels}, {columns}] W,
            {w_type}{zeros} Z) => (int32[B, T, {columns}] y) {{ y = MatMulInteger(x, W, zero, Z) }}""",
        ["QuantizedFC"],
        ["quantized_fc"],
        sizes=[{"B": 1, "T": 1}, {"B": 2, "T": 7}, {"B": 3, "T": 151}, {"B": 0, "T": 4}],
    )


@pytest.mark.parametrize("pair", [(127, 127), (-128, -128), (64, 64), (64, 65), (-64, -65), (127, -128), (127, 1)])
def test_pairs_of_large_products_do_not_saturate(pair):
    weights = np.zeros((12, 70), np.int8)
    weights[10:, 69] = pair
    assert_exact(
        "(uint8[5, 12] x, int8[12, 70] W) => (int32[5, 70] y) { y = MatMulInteger(x, W) }",
        ["QuantizedFC"],
        ["quantized_fc"],
        values={"x": np.full((5, 12), 255), "W": weights},
    )


@pytest.mark.parametrize(
    ("x", "w", "call"),
    [
        ((2, 13, 37), (37, 83), "MatMulInteger"),
        ((2, 10, 5, 7), (22, 5, 3, 2), "ConvInteger<group=2, pads=[1,1,1,0]>"),
        ((2, 7, 5, 9), (35, 7, 2, 3), "ConvInteger<strides=[1,2]>"),
    ],
)
@pytest.mark.parametrize("outlier_rate", [0.02, 0.06, 0.5])
def test_outlier_weights_do_not_saturate(x, w, call, outlier_rate):
    rng = np.random.default_rng(0)
    weights = np.where(rng.random(w) < outlier_rate / 8, rng.choice([-128, 127], w), rng.integers(-60, 60, w))
    values = {"x": rng.integers(200, 256, x), "W": weights}
    case = parse(f"(uint8{list(x)} x, int8{list(w)} W) => (int32[] y) {{ y = {call}(x, W) }}", values=values)
    runner, (feeds,) = Runner(case.model), case.requests
    np.testing.assert_array_equal(runner.run(feeds)[0], run_reference(case.model, feeds)[0])
    (step,) = runner.report.steps
    assert step.variant.startswith("int8")
    assert outlier_rate > 0.02 or (step.variant == "int8 as int16") == (opweld_native.instruction_set() == "baseline")


@pytest.mark.parametrize(
    ("x", "w", "call"),
    [
        ((2, 23, 352), (352, 83), "MatMulInteger"),
        ((2, 96, 5, 7), (70, 96, 3, 2), "ConvInteger<pads=[1,1,1,0], strides=[1,2]>"),
    ],
)
@pytest.mark.parametrize("weight", [32, -32])
def test_sums_in_16_bits_are_exact_around_their_limit(x, w, call, weight):
    """16 products of 63 and 32 fit in int16, and those of 65 and 32 do not."""
    rng = np.random.default_rng(0)
    weights = np.where(rng.random(w) < 0.01, -weight, weight)
    case = parse(f"(uint8{list(x)} x, int8{list(w)} W) => (int32[] y) {{ y = {call}(x, W) }}", values={"W": weights})
    runner = Runner(case.model)
    for outlier, rate in (63, 0), (64, 1), (65, 0.9), (255, 0.002):
        feeds = {"x": np.where(rng.random(x) < rate, outlier, 63).astype(np.uint8)}
        np.testing.assert_array_equal(runner.run(feeds)[0], run_reference(case.model, feeds)[0])


@pytest.mark.parametrize(
    ("a", "b", "a_zero", "b_zero"),
    [
        ("uint8[M, 9]", "uint8[9, N]", "uint8", "uint8[N]"),
        ("uint8[B, 3, M, 21]", "int8[3, 21, N]", "uint8[B, 3, M, 1]", "int8[3, 1, N]"),
        ("uint8[1, 131]", "int8[131, 4301]", "uint8", "int8"),
        ("int8[2, 3, 37]", "uint8[2, 37, 83]", "int8", "uint8[2, 1, 83]"),
        ("uint8[2, 35, 301]", "int8[301, 277]", "uint8[2, 35, 1]", "int8[277]"),
        ("uint8[7, 19]", "uint8[2, 3, 19, 70]", "uint8", "uint8"),
        ("int8[M, 0]", "int8[B, 0, N]", "int8", "int8"),
    ],
)
def test_non_constant_operands(a, b, a_zero, b_zero):
    assert_exact(
        f"({a} a, {b} b, {a_zero} az, {b_zero} bz) => (int32[] y) {{ y = MatMulInteger(a, b, az, bz) }}",
        ["MatMulInteger"],
        ["integer_matmul"],
    )


@pytest.mark.parametrize("types", [("uint8", "int8"), ("int8", "uint8")])
@pytest.mark.parametrize(
    ("x", "w", "attributes"),
    [
        ("B, 8, H, V", "70, 8, 1, 1", "group = 1"),
        ("B, 8, H, V", "5, 8, 1, 1", "strides = [2, 3]"),
        ("B, 3, H, V", "18, 3, 5, 3", "strides = [2, 1], pads = [2, 1, 0, 3]"),
        ("B, 5, H, V", "7, 5, 2, 3", "dilations = [3, 2], pads = [1, 0, 2, 1]"),
        ("B, 6, H, V", "10, 3, 3, 2", 'group = 2, auto_pad = "SAME_LOWER"'),
        ("B, 77, H, V", "77, 1, 3, 3", "group = 77, pads = [1, 1, 1, 1], strides = [1, 2]"),
        ("B, 3, H, V", "6, 1, 3, 3", "group = 3"),
        ("B, 4, H", "9, 4, 3", "pads = [2, 1]"),
        ("B, 2, 4, H, V", "3, 2, 2, 3, 1", "pads = [1, 0, 1, 0, 2, 1]"),
    ],
)
def test_convolution(types, x, w, attributes):
    def run_float_conv(_model, feeds):
        return [
            oracle.run_onnxruntime(float_case.model, {"x": feeds["x"].astype(np.float32) - feeds["zero"]})[0].astype(
                np.int32
            )
        ]

    shape = [int(size) for size in w.split(",")]
    rng = np.random.default_rng(0)
    weights, zeros = (rng.integers(0, 256, size).astype(types[1]) for size in (shape, shape[0]))
    real = (weights.T.astype(np.float32) - zeros).T  # the sums stay below 2^24, so floats are exact
    float_case = parse(
        f"(float[{x}] x, float[{w}] W) => (float[] y) {{ y = Conv<{attributes}>(x, W) }}", values={"W": real}
    )
    assert_fuses(
        f"""({types[0]}[{x}] x, {types[0]} zero, {types[1]}[{w}] W, {types[1]}[{shape[0]}] Z) => (int32[] y)
            {{ y = ConvInteger<{attributes}>(x, W, zero, Z) }}""",
        ["QuantizedConv"],
        ["quantized_convolution"],
        values={"W": weights, "Z": zeros},
        sizes=[{"B": 2, "H": 9} | ({"V": 11} if "V" in x else {}), {"B": 1, "H": 23} | ({"V": 6} if "V" in x else {})],
        oracle=run_float_conv,
        near_misses=False,
    )


@pytest.mark.parametrize(
    ("inputs", "reason"),
    [
        ("uint8[2, 3, 4] x, int8[2, 4, 5] W, uint8 zero", "the weights must have rank 2; got 3"),
        ("uint8[3, 0] x, int8[0, 5] W, uint8 zero", "the weights are empty"),
    ],
)
def test_refusals(inputs, reason):
    assert_declines(f"({inputs}) => (int32[] y) {{ y = MatMulInteger(x, W, zero) }}", reason, oracle=run_reference)


def test_declines_vector_zero_point():
    text = "(uint8[4, 4] x, int8[4, 5] W, uint8[4] zero) => (int32[] y) { y = MatMulInteger(x, W, zero) }"
    weights = np.arange(20).reshape(4, 5)

    def compute_expected(_model, feeds):
        return [((feeds["x"].astype(int) - feeds["zero"][:, None]) @ weights).astype(np.int32)]

    assert_declines(text, "must be per-tensor or per-row", oracle=compute_expected, values={"W": weights})


def test_mismatched_k_raises():
    case = parse("(uint8[M, K] x, int8[4, 5] W) => (int32[] y) { y = MatMulInteger(x, W) }")
    with pytest.raises(opweld.RunError, match="cannot multiply the shapes"):
        Runner(case.model).run({"x": np.zeros((2, 3), np.uint8)})


@pytest.mark.no_rerun
@pytest.mark.skipif("ONEDNN_MAX_CPU_ISA" in os.environ, reason="the instructions are limited already")
@pytest.mark.parametrize("limit", ["AVX2", "AVX2_VNNI", "AVX512_CORE"])
def test_on_older_cpus(limit):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    process = subprocess.run(command, env=os.environ | {"ONEDNN_MAX_CPU_ISA": limit}, capture_output=True, check=False)
    assert process.returncode == 0, process.stdout.decode()
