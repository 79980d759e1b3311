"""The int8 plugin's layers on oneDNN."""

import numpy as np
import pytest

import opweld_native as native
from opweld import Pass, SessionOptions, rule
from opweld.testing import Runner, parse
from opweld_native import _native

pytestmark = pytest.mark.skipif(not (native.onednn_version() and _native.has_vnni()), reason="needs oneDNN and VNNI")
RNG = np.random.default_rng(0)


def run_kernel(text, feeds, kernel, constants=None, plugins=None):
    other_kernel = "quantized_fc" if kernel == "onednn_quantized_fc" else "onednn_quantized_fc"
    options = SessionOptions(disabled_passes=[other_kernel])
    runner = Runner(parse(text, values=constants or {}).model, plugins, options)
    assert kernel in [step.kernel for step in runner.report.steps]
    return runner.run(feeds)[0]


def draw_extremes(dtype, *shape):
    """Mostly the type's minimum and maximum, whose products saturate int16 sums."""
    limits = np.iinfo(dtype)
    return RNG.choice([limits.min, limits.max, limits.max, 3], shape).astype(dtype)


@pytest.mark.parametrize("x_type", ["uint8", "int8"])
@pytest.mark.parametrize("w_type", ["uint8", "int8"])
@pytest.mark.parametrize("rows", [0, 1, 37])
def test_sums_are_exact(x_type, w_type, rows):
    text = f"""({x_type}[2,m,1301] x, {w_type}[1301,19] W, {x_type} zero, {w_type}[19] Z) => (int32[] y)
        {{ y = MatMulInteger(x, W, zero, Z) }}"""
    x, w, zero, zeros = (
        draw_extremes(x_type, 2, rows, 1301),
        draw_extremes(w_type, 1301, 19),
        draw_extremes(x_type),
        draw_extremes(w_type, 19),
    )
    y = run_kernel(text, {"x": x, "zero": np.asarray(zero)}, "onednn_quantized_fc", {"W": w, "Z": zeros})
    np.testing.assert_array_equal(y, (x.astype(np.int32) - zero) @ (w.astype(np.int32) - zeros), strict=True)


@pytest.mark.parametrize("result", ["uint8", "int8"])
def test_quantized_output(result):
    text = f"""(uint8[m,33] x, int8[33,21] W) => ({result}[] y)
        <float half = {{0.5}}, float step = {{512}}, uint8 zero = {{7}}, int8 none = {{0}}, {result} last = {{9}}>
        {{ y = QLinearMatMul(x, half, zero, W, half, none, step, last) }}"""
    x, w = draw_extremes("uint8", 5, 33), draw_extremes("int8", 33, 21)
    levels = np.rint((x.astype(np.int64) - 7) @ w / 2048) + 9
    expected = levels.clip(np.iinfo(result).min, np.iinfo(result).max).astype(result)
    np.testing.assert_array_equal(run_kernel(text, {"x": x}, "onednn_quantized_fc", {"W": w}), expected, strict=True)


def test_per_row_scales_and_post_ops():
    text = """(float[b,m,40] x, float[40,35] W, float[b,m,35] r) => (float[] y)
        { p = MatMul(x, W) t = Relu(p) y = Add(t, r) }"""
    x, r, w, bias = (RNG.standard_normal(shape, np.float32) for shape in [(3, 301, 40), (3, 301, 35), (40, 35), 35])

    @rule(lambda op, x: op.MatMul(x, ...))
    def quantize_matmul(op, x):
        rows = op.node("QuantizeRows", [x], {"row_axes": 2}, outputs=3).outputs
        scales = np.abs(w).max(0) / 127
        return op.QuantizedFC(*rows, np.rint(w / scales).astype(np.int8), scales, None, bias)

    plugins = ["int8", "fc-enable", Pass("quantize_matmul", [quantize_matmul], "simplify")]
    expected, actual = (
        run_kernel(text, {"x": x, "r": r}, kernel, {"W": w}, plugins)
        for kernel in ("quantized_fc", "onednn_quantized_fc")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    np.testing.assert_allclose(actual, np.maximum(x @ w + bias, 0) + r, atol=0.4)
