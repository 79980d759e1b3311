"""Block-quantized weights in each storage format, against a float64 matmul and ONNX Runtime."""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opweld
from opweld import testing
from opweld.testing import Runner, parse

assert_fuses = functools.partial(testing.assert_fuses, oracle=oracle.run_onnxruntime, near_misses=False)


def pack_bits(quantized, bits):
    bit_rows = np.unpackbits(quantized[..., None], axis=-1, count=bits, bitorder="little").reshape(len(quantized), -1)
    return np.packbits(bit_rows, axis=1, bitorder="little")


class Layer(NamedTuple):
    """A MatMulNBits whose constants' names end in `name`."""

    k: int
    n: int
    bits: int = 4
    block: int = 32
    zeros: str = ""  # or "bytes", or "floats"
    scale_dtype: type = np.float32  # of the scales
    accuracy_level: int = 0
    name: str = ""

    def draw_parameters(self):
        rng, blocks = np.random.default_rng(list(self.name.encode())), -(-self.k // self.block)
        quantized = rng.integers(0, 1 << self.bits, (self.n, blocks * self.block), np.uint8)
        scales = rng.normal(0, 0.5**self.bits / 4, (self.n, blocks)).astype(self.scale_dtype).astype(np.float32)
        zeros = rng.integers(0, 1 << self.bits, scales.shape, np.uint8)
        midpoints = np.full_like(zeros, 1 << self.bits - 1)
        return quantized, scales, {"": midpoints, "bytes": zeros, "floats": zeros * np.float32(0.9)}[self.zeros]

    def dequantize_weights(self):
        quantized, scales, zeros = (x.astype(float) for x in self.draw_parameters())
        return ((quantized - zeros.repeat(self.block, 1)) * scales.repeat(self.block, 1))[:, : self.k].T

    def create_initializers(self):
        quantized, scales, zeros = self.draw_parameters()
        initializers = {"W": pack_bits(quantized, self.bits).reshape(*scales.shape, -1), "S": scales}
        initializers |= {"Z": pack_bits(zeros, self.bits) if self.zeros == "bytes" else zeros} if self.zeros else {}
        return {key + self.name: array for key, array in initializers.items()}

    def format_call(self, x="x", optional_inputs=""):
        sizes = f"K={self.k}, N={self.n}, bits={self.bits}, block_size={self.block}"
        inputs = ", ".join([x, *self.create_initializers()]) + optional_inputs
        return f"com.microsoft.MatMulNBits<{sizes}, accuracy_level={self.accuracy_level}>({inputs})"


def build_model(text, *layers, **constants):
    proto = parse(text, opset=21).model
    constants |= {name: array for layer in layers for name, array in layer.create_initializers().items()}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    return proto


def build_matmul(layer):
    return build_model(f"(float[M,{layer.k}] x) => (float[] y) {{ y = {layer.format_call()} }}", layer)


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    st.builds(
        Layer,
        st.sampled_from([5, 32, 77, 288, 1100, 2304]),
        st.integers(1, 150),
        st.sampled_from([2, 4, 8]),
        st.sampled_from([16, 32, 64, 128, 256, 512]),
        st.sampled_from(["", "bytes", "floats"]),
        st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16]),
        st.sampled_from([0, 1, 2, 3, 4, 4, 4, 4]),
        st.just(""),
    ),
    st.integers(0, 23),
)
def test_random_matmul_matches_float64(layer, rows):
    runner, weights, rng = Runner(build_matmul(layer)), layer.dequantize_weights(), np.random.default_rng(rows)
    assert [step.kernel for step in runner.report.steps] == ["block_fc"]
    x = rng.standard_normal((rows, layer.k), np.float32)
    if layer.accuracy_level == 4:  # integers with a 127 in each block quantize to int8 exactly
        x = np.where(np.arange(layer.k) % 16, (x * 30).round().clip(-127, 127), np.float32(127))
    (y,) = runner.run({"x": x})
    assert y.shape == (rows, layer.n)
    assert (abs(y - x @ weights) <= 5e-5 * (abs(x) @ abs(weights))).all()


@pytest.mark.parametrize(("bits", "block", "zeros"), [(2, 16, "bytes"), (4, 32, ""), (4, 128, "bytes"), (8, 64, "")])
def test_int8_activation_error_is_within_onnx_runtime_error(bits, block, zeros):
    layer = Layer(640, 70, bits, block, zeros, accuracy_level=4)
    x = np.random.default_rng(0).standard_t(3, (33, 640)).astype(np.float32)
    actual, ort_output = (
        Runner(build_matmul(layer)).run({"x": x})[0],
        oracle.run_onnxruntime(build_matmul(layer), {"x": x})[0],
    )
    blocks = x.reshape(33, -1, block)
    scales = abs(blocks).max(-1, keepdims=True) / 127
    reference = ((blocks / scales).round() * scales).reshape(x.shape) @ layer.dequantize_weights()
    errors = [np.linalg.norm(y - x @ layer.dequantize_weights()) for y in (actual, ort_output, reference)]
    assert errors[0] <= 1.01 * max(errors[1:])  # where ONNX Runtime has no int8 kernel, it stays in float32


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_value_does_not_propagate_across_rows(value):
    x = np.ones((3, 64), np.float32)
    x[1, 40], x[2] = value, 0
    (y,) = Runner(build_matmul(Layer(64, 19, accuracy_level=4))).run({"x": x})
    assert np.isfinite(y[0]).all()
    assert not np.isfinite(y[1]).any()
    assert not y[2].any()


@pytest.mark.parametrize("zeros", ["", "bytes"])
@pytest.mark.parametrize("gate", ["a = Relu(g) y = Mul(a, u)", "a = Relu(u) y = Mul(a, g)"])
def test_split_matmul_fuses_into_gated_fc(zeros, gate):
    gate_up = Layer(48, 150, zeros=zeros)
    text = f"(float[B,T,48] x) => (y) {{ m = {gate_up.format_call()} g, u = Split<axis=2, num_outputs=2>(m) {gate} }}"
    assert_fuses(build_model(text, gate_up), ["GatedFC"], ["block_fc"])


def test_feed_forward_block_fuses_into_two_steps():
    gate, up, down = Layer(48, 70, name="g"), Layer(48, 70, name="u"), Layer(70, 48, 8, 16, name="d")
    text = f"""(float[B,T,48] x, float[70] C) => (float[] y) {{ g = {gate.format_call()} b = Add(g, C) s = Sigmoid(b)
        a = Mul(b, s) u = {up.format_call(optional_inputs=', "", "", C')}
        m = Mul(a, u) d = {down.format_call("m")} y = Add(d, x) }}"""
    assert_fuses(build_model(text, gate, up, down), ["GatedFC", "FC + add"], ["block_fc"])


@pytest.mark.parametrize("zeros", ["", "bytes"])
@pytest.mark.parametrize("activation", ["s = Sigmoid(b) a = Mul(b, s)", "a = HardSwish(b)"])
def test_int8_activations_give_a_row_the_same_bits_alone_and_in_a_batch(zeros, activation):
    """One row uses the GEMV, and several use the GEMM. The last layer has two K blocks."""
    gate, up = (Layer(75, 1130, zeros=zeros, accuracy_level=4, name=name) for name in "gu")
    down = Layer(1130, 75, zeros=zeros, accuracy_level=4, name="d")
    text = f"""(float[M,75] x) => (float[] y) {{ g = {gate.format_call()} b = Add(g, C)
        {activation} u = {up.format_call()} m = Mul(a, u) d = {down.format_call("m")} e = Add(d, D) y = Add(e, x) }}"""
    rng = np.random.default_rng(0)
    biases = {"C": rng.standard_normal(1130, np.float32), "D": rng.standard_normal(75, np.float32)}
    runner = Runner(build_model(text, gate, up, down, **biases))
    x = rng.standard_normal((7, 75), np.float32)
    actual = np.concatenate([runner.run({"x": row[None]})[0] for row in x])
    assert [step.kernel for step in runner.report.steps] == ["block_fc", "block_fc"]
    np.testing.assert_array_equal(actual, runner.run({"x": x})[0])


@pytest.mark.parametrize(("bits", "ops"), [(4, ["JoinedFC"]), (8, ["FC", "FC"])])
def test_joining_requires_one_quantization_format(bits, ops):
    q, k = Layer(40, 37, zeros="bytes", name="q"), Layer(40, 50, bits, zeros="bytes", name="k")
    text = f"(float[B,T,40] x) => (float[] q, float[] k) {{ q = {q.format_call()} k = {k.format_call()} }}"
    assert_fuses(build_model(text, q, k), ops, ["block_fc"])


def test_only_live_rows_are_multiplied():
    layer = Layer(40, 37)
    text = f"""(float[B,T,40] x) => (float[] y) <int64 first = {{0}}>
        {{ p = {layer.format_call()} y = Gather<axis=1>(p, first) }}"""
    assert_fuses(build_model(text, layer), {"MoveRows": 1, "BlockWeights": 0}, ["block_fc"])


def test_float16():
    layer = Layer(96, 37, scale_dtype=np.float16)
    float16_initializers = layer.create_initializers() | {"S": layer.create_initializers()["S"].astype(np.float16)}
    text = f"(float16[M,96] x) => (float16[] y) {{ y = {layer.format_call()} }}"
    assert_fuses(build_model(text, **float16_initializers), ["Cast", "FC", "Cast"], ["block_fc"])


def build_tied_embedding(layer):
    parameters = "S, Z" if layer.zeros else "S"
    text = f"""(int64[B,T] ids) => (float[] x, float[] y) <int64[2] flat = {{{layer.n}, -1}}> {{
        table = Reshape(W, flat) y = {layer.format_call()}
        x = com.microsoft.GatherBlockQuantized<bits={layer.bits}, block_size=32>(table, ids, {parameters}) }}"""
    return build_model(text, layer)


TIED_STEPS = ["Clip", "Equal", "Unsqueeze", "BlockGather", "Where", "FC"]


def draw_ids(rng, shape):
    return rng.integers(-150, 150, shape)


@pytest.mark.parametrize(
    "layer",
    [
        Layer(1120, 150),
        Layer(96, 150, 8, zeros="bytes"),
        Layer(96, 150, zeros="bytes"),
        Layer(96, 150, 2, zeros="bytes"),
    ],
)
def test_tied_embedding(layer):
    assert_fuses(build_tied_embedding(layer), TIED_STEPS, ["block_gather", "block_fc"], values={"ids": draw_ids})


@pytest.mark.parametrize("disabled", [[], ["block-quant"]])
def test_an_index_out_of_range_selects_zeros(disabled):
    options, indices = opweld.SessionOptions(disabled_passes=disabled), [[150, -151, 3], [-150, 2**40, 149]]
    sizes = [{"B": 2, "T": 3}]
    testing.assert_equivalent(
        build_tied_embedding(Layer(32, 150)),
        options=options,
        oracle=oracle.run_onnxruntime,
        values={"ids": indices},
        sizes=sizes,
    )


@pytest.mark.parametrize("pass_set", ["none", "onednn"])
def test_weights_stay_packed_in_every_pass_set(pass_set):
    options = opweld.SessionOptions(pass_set=pass_set)
    report = testing.assert_equivalent(
        build_tied_embedding(Layer(96, 150)), options=options, oracle=oracle.run_onnxruntime, values={"ids": draw_ids}
    )
    kernels = {step.kernel for step in report.steps if step.plugin == "block-quant"}
    assert kernels == {"block_gather", "block_matmul" if pass_set == "none" else "block_fc"}


@pytest.mark.parametrize("matmul", ["MatMul(x, D)", Layer(40, 37).format_call()])
def test_bias_pass_reports_nothing_where_fc_is_undefined(matmul):
    text = f"(float[M,40] x, float[40,37] D, float[37] C) => (float[] y) {{ m = {matmul} y = Add(m, C) }}"
    options = opweld.SessionOptions(pass_set="none")
    report = testing.assert_equivalent(build_model(text, Layer(40, 37)), options=options, oracle=oracle.run_onnxruntime)
    assert "block_quant_bias" not in str(report)


def test_saved_file_stores_tied_packed_weights_once(tmp_path):
    source, path = build_tied_embedding(Layer(512, 150, zeros="bytes")), tmp_path / "saved.onnx"
    opweld.optimize(source.SerializeToString(), path)
    assert path.stat().st_size < 1.2 * source.ByteSize()
    assert_fuses(onnx.load(path), TIED_STEPS, ["block_gather", "block_fc"], values={"ids": draw_ids})


@pytest.mark.parametrize(
    "disabled", ["block-quant", "block_fc", "block_gather", "fc-enable", "packed-gemm", "simplify"]
)
@pytest.mark.parametrize("bits", [2, 4])
def test_disabled_fusion(disabled, bits):
    options = opweld.SessionOptions(disabled_passes=[disabled])
    testing.assert_equivalent(
        build_tied_embedding(Layer(96, 150, bits)),
        options=options,
        oracle=oracle.run_onnxruntime,
        values={"ids": draw_ids},
    )


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, np.uint8])
@pytest.mark.parametrize(
    ("axis", "nodes", "ops"),
    [
        (0, "y = MatMul(x, w)", ["FC"]),
        (1, "y = Gemm<transB=1>(x, w, C)", ["FC"]),
        (1, "t = Transpose(w) e = Gather(w, ids) y = MatMul(e, t)", ["BlockGather", "FC"]),
    ],
)
@pytest.mark.parametrize("zeros", ["", ", Z"])
def test_dequantize_linear_in_blocks(dtype, axis, nodes, ops, zeros):
    rng = np.random.default_rng(0)
    quantized, zero_points = (
        rng.integers(0, 256, shape).astype(np.uint8).astype(dtype) for shape in ((150, 77), (150, 4))
    )
    constants = {"W": quantized, "S": rng.normal(0, 0.01, (150, 4)).astype(np.float32), "Z": zero_points}
    text = f"""(float[M,77] x, int64[M] ids, float[150] C) => (float[] y)
        {{ w = DequantizeLinear<axis={axis}, block_size=24>(W, S{zeros}) {nodes} }}"""
    constants = {name: np.ascontiguousarray(x.swapaxes(axis, 1)) for name, x in constants.items()}
    assert_fuses(build_model(text, **constants), ops, ["block_fc"], values={"ids": draw_ids})


@pytest.mark.parametrize(("dtype", "low"), [(ml_dtypes.int2, -2), (ml_dtypes.uint2, 0)])
def test_dequantize_linear_of_2_bits(dtype, low):
    rng = np.random.default_rng(0)
    quantized, zeros = (rng.integers(low, low + 4, shape) for shape in ((77, 19), (5, 19)))
    scales, x = rng.standard_normal((5, 19), np.float32), rng.standard_normal((3, 77), np.float32)
    text = "(float[M,77] x) => (float[] y) { w = DequantizeLinear<axis=0, block_size=16>(W, S, Z) y = MatMul(x, w) }"
    model = build_model(text, W=quantized.astype(dtype), S=scales, Z=zeros.astype(dtype))
    model.opset_import[0].version = 25
    runner, weights = Runner(model), (quantized - zeros.repeat(16, 0)[:77]) * scales.repeat(16, 0)[:77]
    assert [step.kernel for step in runner.report.steps] == ["block_fc"]
    assert (abs(runner.run({"x": x})[0] - x @ weights) <= 5e-5 * (abs(x) @ abs(weights))).all()


@pytest.mark.parametrize(
    ("settings", "scales", "reason"),
    [
        ("axis=1, block_size=16", (32, 3), "the block axis is 1; expected 0"),
        ("axis=0, block_size=4", (8, 48), "block_size is 4; expected a positive multiple of 8"),
    ],
)
def test_refusals(settings, scales, reason):
    text = f"""(float[M,32] x, int8[32,48] W, float{list(scales)} S) => (float[] y)
        {{ w = DequantizeLinear<{settings}>(W, S) y = MatMul(x, w) }}"""
    testing.assert_declines(text, reason, "block_quant_import", oracle=oracle.run_onnxruntime, opset=21)


def test_weight_size_mismatch_raises():
    layer = Layer(64, 19)
    text = f"(float[M,96] x) => (float[] y) {{ y = {layer._replace(k=96).format_call()} }}"
    with pytest.raises(opweld.UnsupportedError, match="B has 608 elements; K, N and block_size require 912"):
        Runner(build_model(text, layer))


@pytest.mark.parametrize("size", ["K=64, ", "N=19, ", "block_size=32, "])
def test_missing_size_attribute_raises(size):
    layer = Layer(64, 19)
    text = f"(float[M,64] x) => (float[] y) {{ y = {layer.format_call().replace(size, '')} }}"
    with pytest.raises(opweld.UnsupportedError, match="K, N or block_size is missing"):
        Runner(build_model(text, layer))
