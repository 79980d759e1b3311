import numpy as np
import oracle
import pytest

import opweld_native
from opweld import Priority, SessionOptions, kernel
from opweld.testing import Runner, assert_declines, assert_fuses, parse
from opweld_native import quantized

INT8 = SessionOptions(precision="int8")
SETTINGS = {"options": INT8, "oracle": oracle.run_onnxruntime, "near_misses": False}
# Of normally distributed operands, each is quantized in steps of about 1/36 of its standard deviation.
MAX_RMS_ERROR = 0.014
GATED_LAYERS = """(float[B, T, 150] x, float[150, 70] V, float[150, 70] W, float[70] C) => (float[] y) {
    product = MatMul(x, V)
    biased = Add(product, C)
    gate = Relu(biased)
    other = MatMul(x, W)
    y = Mul(gate, other)
}"""
requires_own_gemm = pytest.mark.skipif(
    opweld_native.instruction_set() == "baseline", reason="oneDNN's FC layers are not merged"
)


def run_matmul(x, weights, plugins=None):
    text = f"(float[M, {len(weights)}] x, float{list(weights.shape)} W) => (float[] y) {{ y = MatMul(x, W) }}"
    runner = Runner(parse(text, values={"W": weights}).model, plugins, INT8)
    (step,) = runner.report.steps
    assert step.variant.startswith("rotated int8")
    return runner.run({"x": np.float32(x)})[0]


def compute_row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


@pytest.mark.parametrize(("rows", "k", "columns"), [(1, 96, 201), (13, 128, 264), (7, 129, 283), (230, 700, 217)])
def test_error_of_normal_operands(rows, k, columns):
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((rows, k)), rng.standard_normal((k, columns)) * rng.uniform(0.5, 2, columns)
    assert compute_row_errors(run_matmul(x, weights), x @ weights).max() < 1.25 * MAX_RMS_ERROR


@pytest.mark.parametrize("scale", [1e-28, 1e-17, 1e17, 1e33])
def test_error_does_not_depend_on_magnitude(scale):
    weights = np.random.default_rng(0).standard_normal((256, 90))
    x = weights.T[:11]
    assert compute_row_errors(run_matmul(x * scale, weights).astype(float) / scale, x @ weights).max() < 0.03


def test_rotation_spreads_outliers():
    """With one scale per row, the other inputs would have 2 of the 255 levels."""
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((9, 384)), rng.standard_normal((384, 200))
    x[:, 77], weights[77] = 300, 0
    assert compute_row_errors(run_matmul(x, weights), x @ weights).max() < 2 * MAX_RMS_ERROR


@kernel("FC", attributes=["*", "precision", "balance"], priority=Priority.MATRIX_UNIT)
def emulated_vnni_fc(node):
    return quantized.make_rotated_fc_recipe(node, node.attrs.get("balance"), emulate_vnni=True)


@pytest.mark.parametrize("density", [0.005, 0.02, 1])
def test_sums_are_exact_at_their_limits(density):
    """A row that is parallel to a column reaches the Cauchy-Schwarz bound. The emulation has only 32-bit sums."""
    rng = np.random.default_rng(0)
    weights = rng.choice([-1.0, 1.0], (300, 203)) * (rng.random((300, 203)) < density)
    x = np.concatenate([weights.T, -weights.T])
    actual = run_matmul(x, weights)
    np.testing.assert_allclose(actual, run_matmul(x, weights, [emulated_vnni_fc]), atol=1e-4)
    np.testing.assert_allclose(actual, x @ weights, atol=0.01 * (x @ weights).max())


@requires_own_gemm
def test_gated_layers():
    assert_fuses(GATED_LAYERS, ["GatedFC"], ["rotated_fc"], tolerance=2 * 0.02, **SETTINGS)


@requires_own_gemm
def test_joined_layers():
    text = """(float[B, T, 150] x, float[150, 70] V, float[150, 33] W) => (float[] y, float[] z)
        { y = MatMul(x, V) z = MatMul(x, W) }"""
    assert_fuses(text, ["JoinedFC"], ["rotated_fc"], tolerance=0.02, **SETTINGS)


@requires_own_gemm
def test_nothing_is_quantized_by_default():
    assert_fuses(GATED_LAYERS, ["GatedFC"], oracle=oracle.run_onnxruntime, near_misses=False)


@pytest.mark.parametrize("other_row", [0, 1e6, np.nan, np.inf])
@pytest.mark.parametrize("row_count", [1, 3])
def test_rows_are_batch_invariant(other_row, row_count):
    case = parse(GATED_LAYERS, sizes=[{"B": 1, "T": row_count}])
    runner, x = Runner(case.model, options=INT8), case.requests[0]["x"]
    other = np.zeros_like(x)
    other[..., 140] = other_row
    (batched,) = runner.run({"x": np.concatenate([other, x])})
    np.testing.assert_array_equal(batched[1:], runner.run({"x": x})[0])
    assert np.isnan(batched[0]).all() != np.isfinite(other_row)


def test_channels_that_a_norm_amplifies_are_attenuated():
    """Unbalanced, the error is 0.05: the outlier sets the scale, and most columns have no weight for it."""
    rng = np.random.default_rng(0)
    scale, weights = np.ones(128), rng.standard_normal((128, 200))
    scale[5], weights[5, :100] = 12, 0
    x = rng.standard_normal((40, 128), np.float32)
    x[:, 5] = 5
    text = """(float[M, 128] x, float[128] S, float[128, 200] W) => (float[] y)
        { normalized = LayerNormalization(x, S) y = MatMul(normalized, W) }"""
    model = parse(text, values={"S": scale, "W": weights}).model
    (actual,), (expected,) = Runner(model, options=INT8).run({"x": x}), oracle.run_onnxruntime(model, {"x": x})
    assert compute_row_errors(actual[:, :100], expected[:, :100]).max() < 1.5 * MAX_RMS_ERROR


@pytest.mark.parametrize(("disabled", "expected_kernel"), [([], "int16_fc"), (["int16"], None)])
def test_sensitive_layer_keeps_more_bits(disabled, expected_kernel):
    weights = np.random.default_rng(0).standard_normal((128, 70))
    weights[3] *= 40
    report = assert_declines(
        "(float[M, 128] x, float[128, 70] W) => (float[] y) { y = MatMul(x, W) }",
        "the layer is sensitive",
        "int8_on_request",
        options=SessionOptions(precision="int8", disabled_passes=disabled),
        values={"W": weights},
        oracle=oracle.run_onnxruntime,
        tolerance=4e-3 if expected_kernel else 1e-5,
    )
    assert expected_kernel in (None, report.steps[0].kernel)


@pytest.mark.parametrize(("scale", "expected_kernel"), [(3, "rotated_fc"), (5, "int16_fc")])
def test_layer_after_amplifying_normalization_keeps_more_bits(scale, expected_kernel):
    assert_fuses(
        """(float[M, 128] x, float[128] S, float[128, 70] W) => (float[] y)
        { n = LayerNormalization(x, S) y = MatMul(n, W) }""",
        ["LayerNormalization", "FC"],
        [expected_kernel],
        options=SessionOptions(precision="int8"),
        values={"S": np.where(np.arange(128) == 3, scale, 1)},
        oracle=oracle.run_onnxruntime,
        tolerance=3e-2 if expected_kernel == "rotated_fc" else 4e-3,
        near_misses=False,
    )


@pytest.mark.parametrize(
    ("inputs", "values", "reason"),
    [
        ("float[M, 128] x, float[128, 3] W, float[3] C", {}, "at least 96 input and 64 output channels; got 128 and 3"),
        ("float[M, 50] x, float[50, 70] W, float[70] C", {}, "got 50 and 70"),
        (
            "float[M, 128] x, float[128, 70] W, float[70] C",
            {"W": np.where(np.arange(70) == 3, np.nan, np.eye(128, 70))},
            "expected finite weights",
        ),
    ],
)
def test_refusals(inputs, values, reason):
    text = f"({inputs}) => (float[] y) {{ y = Gemm(x, W, C) }}"
    assert_declines(text, reason, "int8_on_request", values=values, **SETTINGS)


def make_convolution(x, weights, attributes):
    return f"""(float[{x}] x, float[{weights}] W, float[70] C) => (float[] y)
        {{ conv = Conv<{attributes}>(x, W, C) y = Relu(conv) }}"""


@pytest.mark.parametrize(
    ("x", "weights", "attributes"),
    [
        ("B, 133, 7, 9", "70, 133, 3, 2", "pads = [1, 1, 2, 0], strides = [1, 2]"),
        ("B, 128, 5, 11", "70, 128, 1, 1", "group = 1"),
        ("B, 96, 8, 9", "70, 96, 3, 3", 'auto_pad = "SAME_UPPER"'),
        ("B, 100, 17", "70, 100, 3", "dilations = [2], pads = [0, 3]"),
        ("B, 97, 3, 4, 5", "70, 97, 2, 1, 3", "pads = [1, 0, 1, 0, 2, 1]"),
    ],
)
def test_convolution(x, weights, attributes):
    assert_fuses(make_convolution(x, weights, attributes), ["RotatedConv + relu"], tolerance=0.02, **SETTINGS)


def test_grouped_convolution_stays_float32():
    assert_declines(make_convolution("B, 200, 5", "70, 100, 3", "group = 2"), "group must be 1; got 2", **SETTINGS)


def test_pixels_do_not_depend_on_distant_pixels():
    case = parse(make_convolution("B, 133, 7, 9", "70, 133, 3, 2", "pads = [1, 1, 1, 0]"), sizes=[{"B": 2}])
    runner, x = Runner(case.model, options=INT8), case.requests[0]["x"]
    (expected,) = runner.run({"x": x[1:]})
    x[0], x[1, :, 0] = np.nan, 1e6
    np.testing.assert_array_equal(runner.run({"x": x})[0][1:, :, 2:], expected[:, :, 2:])
