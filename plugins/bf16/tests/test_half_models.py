"""Models in float16 and bfloat16. The oracle runs the same graph in float32."""

import ml_dtypes
import numpy as np
import onnx
import oracle
import pytest

import opweld
import opweld_native
from opweld.testing import Runner, assert_fuses, parse

TYPES = {"float16": (np.float16, 2**-10), "bfloat16": (ml_dtypes.bfloat16, 2**-7)}

BLOCK = """(int64[B, T] ids, {t}[B, T, 12] x, {t}[40, 12] E, {t}[12] G, {t}[12, 20] W, {t}[20] C, {t} Root, {t} One,
            {t} Half) => ({t}[] y, int64[] shape) {{
    rows = Gather(E, ids)
    sum = Add(rows, x)
    normal = LayerNormalization(sum, G)
    product = MatMul(normal, W)
    h = Add(product, C)
    scaled = Div(h, Root)
    erf = Erf(scaled)
    shifted = Add(erf, One)
    gated = Mul(h, shifted)
    y = Mul(gated, Half)
    shape = Shape(product)
}}"""


@pytest.mark.parametrize("name", TYPES)
def test_block_fuses_as_in_float32(name):
    dtype, epsilon = TYPES[name]
    values = {"Root": 2**0.5, "One": 1, "Half": 0.5, "ids": lambda rng, shape: rng.integers(0, 40, shape)}
    case = parse(BLOCK.format(t=name), values=values)
    constants = {item.name: onnx.numpy_helper.to_array(item) for item in case.model.graph.initializer}
    float32_model = parse(BLOCK.format(t="float"), values=constants | {"Root": 2**0.5}).model
    session = opweld.InferenceSession(case.model.SerializeToString())
    for feeds in case.requests:
        y, shape = session.run(None, feeds)
        expected = oracle.run_onnxruntime(float32_model, feeds | {"x": feeds["x"].astype(np.float32)})
        assert y.dtype == dtype
        np.testing.assert_allclose(y.astype(np.float32), expected[0], rtol=epsilon, atol=1e-5)
        np.testing.assert_array_equal(shape, expected[1])
    ops = {"Cast": 3, "Gather": 1, "AddNorm": 1, "FC + gelu_erf": 1}
    report = assert_fuses(
        case.model, ops, values={}, oracle=lambda _, feeds: session.run(None, feeds), near_misses=False
    )
    assert all(step.native for step in report.steps)


@pytest.mark.skipif(opweld_native.instruction_set() == "baseline", reason="oneDNN runs the layer")
@pytest.mark.parametrize(("name", "is_bfloat16"), [("bfloat16", True), ("float16", False)])
def test_only_bfloat16_weights_are_stored_as_bfloat16(name, is_bfloat16):
    case = parse(f"({name}[M, 300] x, {name}[300, 270] W) => ({name}[] y) {{ y = MatMul(x, W) }}")
    weights = onnx.numpy_helper.to_array(case.model.graph.initializer[0]).astype(np.float64)
    runner = Runner(case.model)
    (step,) = (step for step in runner.report.steps if step.op == "FC")
    assert step.variant.endswith("bfloat16 storage") == is_bfloat16
    for feeds in case.requests:
        expected = feeds["x"].astype(np.float64) @ weights
        np.testing.assert_allclose(runner.run(feeds)[0].astype(np.float64), expected, rtol=TYPES[name][1], atol=1e-3)


def test_casts_around_a_float32_part_are_removed():
    assert_fuses(
        """(float[M, 8] x, float16[8, 5] W) => (float[] y) {
            half = Cast<to = 10>(x)
            product = MatMul(half, W)
            single = Cast<to = 1>(product)
            y = Softmax(single)
        }""",
        ["FC", "Softmax"],
        oracle=oracle.run_onnxruntime,
        tolerance=2e-3,
        near_misses=False,
    )


def test_round_trip_cast_still_rounds():
    assert_fuses(
        "(float[M, 8] x) => (float[] y) { half = Cast<to = 10>(x) y = Cast<to = 1>(half) }",
        ["Cast", "Cast"],
        oracle=lambda _, feeds: [feeds["x"].astype(np.float16).astype(np.float32)],
        tolerance=0,
    )


def test_comparison_inputs_are_rounded():
    assert_fuses(
        "(float[3] x, float16 K) => (bool[] y) { half = Cast<to = 10>(x) y = Equal(half, K) }",
        {"Equal": 1},
        values={"x": [0.1, 0.2, 0.09999], "K": 0.1},
        oracle=lambda *_: [np.array([True, False, True])],
        near_misses=False,
    )


def test_constant_of_shape_and_masks():
    report = assert_fuses(
        """(float16[M, N] x, int64[M, N] mask) => (float16[] y, bool[] positive) {
            shape = Shape(x)
            twos = ConstantOfShape<value = float16[1] {16384}>(shape)
            keep = Cast<to = 10>(mask)
            masked = Mul(x, keep)
            y = Sub(masked, twos)
            positive = Greater(x, twos)
        }""",
        {},
        oracle=oracle.run_onnxruntime,
        tolerance=1e-3,
        near_misses=False,
    )
    assert all(step.native for step in report.steps)
