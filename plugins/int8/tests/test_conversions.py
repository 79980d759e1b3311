import numpy as np
import pytest

from opweld import Pass, rule
from opweld.testing import Runner, parse


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16"])
@pytest.mark.parametrize("axis", [None, 0, 1, 2])
def test_quantize_and_dequantize(dtype, axis):
    rng, limits, shape = np.random.default_rng(0), np.iinfo(dtype), (3, 5, 37)
    parameter_shape = [] if axis is None else [shape[axis]]
    scale = rng.choice(np.float32([0.25, 0.3, 0.5]), parameter_shape)
    zero = rng.integers(limits.min, limits.max, parameter_shape)
    x = np.float32(rng.integers(-4 * limits.max, 4 * limits.max, shape) / 8)
    x[0, 0, :2] = np.inf, -np.inf
    text = f"""(float{list(shape)} x, float{parameter_shape or ""} S, {dtype}{parameter_shape or ""} Z) => (q, y) {{
        q = QuantizeLinear<axis={axis or 0}>(x, S, Z) y = DequantizeLinear<axis={axis or 0}>(q, S, Z) }}"""
    runner = Runner(parse(text, opset=21, values={"S": scale, "Z": zero}).model)
    assert [step.kernel for step in runner.report.steps] == ["quantize", "dequantize"]
    scale, zero = (np.reshape(array, [-1] + [1] * (2 - (axis or 0))) for array in (scale, zero))
    levels = np.clip(np.rint(x / scale) + zero, limits.min, limits.max)
    quantized, dequantized = runner.run({"x": x})
    np.testing.assert_array_equal(quantized, levels.astype(dtype), strict=True)
    np.testing.assert_array_equal(dequantized, np.float32(levels - zero) * scale, strict=True)


def test_quantize_rows_feeds_a_layer():
    rng = np.random.default_rng(0)
    x, weights = rng.integers(-55, 201, (9, 41)), rng.integers(-127, 128, (41, 35)).astype(np.int8)
    x[:, :2] = -55, 200
    x = np.float32(x * 2.0 ** np.arange(9)[:, None])

    @rule(lambda op, x: op.MatMul(x, ...))
    def quantize_matmul(op, x):
        rows = op.node("QuantizeRows", [x], {"row_axes": 1}, outputs=3).outputs
        return op.QuantizedFC(*rows, weights, np.float32(1))

    model = parse("(float[9, 41] x, float[41, 35] W) => (float[] y) { y = MatMul(x, W) }").model
    runner = Runner(model, ["int8", Pass("quantize_matmul", [quantize_matmul], "simplify")])
    assert [step.op for step in runner.report.steps] == ["QuantizeRows", "QuantizedFC"]
    np.testing.assert_array_equal(runner.run({"x": x})[0], x @ weights)


@pytest.mark.parametrize("dtype", ["uint16", "int16"])
def test_nan_quantizes_to_zero_in_16_bits(dtype):
    text = f"(float[3] x) => (q) <float s = {{0.5}}, {dtype} z = {{7}}> {{ q = QuantizeLinear(x, s, z) }}"
    assert Runner(parse(text, opset=21).model).run({"x": np.float32([1, np.nan, -1])})[0].tolist() == [9, 0, 5]
