"""Operands are exactly representable in bfloat16, so outputs differ from the oracle's only by float32 rounding."""

import ml_dtypes
import numpy as np
import oracle
import pytest

from opweld import SessionOptions
from opweld.testing import Runner, assert_declines, assert_fuses, parse
from opweld_native import bfloat16_unit, onednn_version

BF16 = SessionOptions(precision="bf16")
FC_KERNELS = ["bfloat_fc", "onednn_bfloat_fc", "widening_fc"]
requires_bf16 = pytest.mark.skipif(bfloat16_unit() == "none", reason="this CPU does not compute in bfloat16")


def draw_bf16(rng, shape):
    return rng.standard_normal(shape).astype(ml_dtypes.bfloat16)


def assert_fusion(text, ops, kernels=(), options=BF16, **settings):
    return assert_fuses(
        text, ops, kernels, options=options, oracle=oracle.run_onnxruntime, near_misses=False, **settings
    )


def select_fc_kernel(kernel):
    if kernel != "widening_fc" and bfloat16_unit() not in ("avx512", "amx" if "onednn" in kernel else ""):
        pytest.skip("this CPU does not run the kernel")
    if "onednn" in kernel and not onednn_version():
        pytest.skip("this build has no oneDNN")
    return SessionOptions(precision="bf16", disabled_passes=[name for name in FC_KERNELS if name != kernel])


@pytest.mark.parametrize("kernel", FC_KERNELS)
@pytest.mark.parametrize(("k", "columns"), [(38, 83), (512, 64)])
def test_fc(kernel, k, columns):
    assert_fusion(
        f"""(float[B, T, {k}] x, float[{k}, {columns}] W, float[{columns}] C, float[B, T, {columns}] r)
            => (float[] y) {{ product = MatMul(x, W) biased = Add(product, C)
                active = Relu(biased) y = Add(active, r) }}""",
        ["FC + relu + add"],
        [kernel],
        select_fc_kernel(kernel),
        values={"x": draw_bf16, "W": draw_bf16},
        sizes=[{"B": 1, "T": 1}, {"B": 3, "T": 101}, {"B": 0, "T": 2}],
    )


@pytest.mark.parametrize("kernel", FC_KERNELS)
def test_weights_round_to_the_nearest(kernel):
    case = parse("(float[40, 40] x, float[40, 50] W) => (float[] y) { y = MatMul(x, W) }", values={"x": np.eye(40)})
    weights = np.frombuffer(case.model.graph.initializer[0].raw_data, np.float32).reshape(40, 50)
    (y,) = Runner(case.model, options=select_fc_kernel(kernel)).run(case.requests[0])
    np.testing.assert_array_equal(y, weights.astype(ml_dtypes.bfloat16).astype(np.float32))


def test_odd_k_and_transposed_input():
    text = "(float[{0}, M] x, float[{0}, 50] W) => (float[] y) {{ y = Gemm<transA = 1>(x, W) }}"
    for k in (39, 40):
        report = assert_fusion(text.format(k), {"FC": 1}, values={"x": draw_bf16, "W": draw_bf16})
        assert report.steps[-1].kernel in FC_KERNELS


def test_nothing_is_rounded_by_default():
    text = "(float[M, 40] x, float[40, 50] W) => (float[] y) { y = MatMul(x, W) }"
    assert assert_fusion(text, ["FC"], options=SessionOptions()).steps[0].kernel not in FC_KERNELS


@requires_bf16
@pytest.mark.parametrize(
    ("w", "attributes"),
    [
        ("70, 20, 1, 1", "group = 1"),
        ("19, 20, 3, 2", "pads = [1, 0, 2, 1], strides = [2, 1]"),
        ("26, 10, 2, 3", "group = 2, dilations = [1, 2]"),
    ],
)
def test_convolution(w, attributes):
    assert_fusion(
        f"""(float[B, 20, 9, 11] x, float[{w}] W, float[{w[:2]}] C) => (float[] y)
            {{ conv = Conv<{attributes}>(x, W, C) y = Relu(conv) }}""",
        ["BfloatConv + relu"],
        values={"x": draw_bf16, "W": draw_bf16},
    )


@pytest.mark.parametrize("tail", ["y = Identity(rows)", "sum = Add(rows, x) y = LayerNormalization(sum, G)"])
def test_tables(tail):
    text = f"""(int64[B, T] ids, float[B, T, 24] x, float[50, 24] E, float[24] G) => (float[] y)
               {{ rows = Gather(E, ids) {tail} }}"""
    values = {"ids": lambda rng, shape: rng.integers(0, 50, shape), "E": draw_bf16}
    assert_fusion(text, {"Gather": 1, "Cast": 1, "EmbedNorm": 0}, values=values)


@pytest.mark.parametrize(
    ("inputs", "node", "reason"),
    [
        ("float[M, 20] x, float[20, 3] W", "MatMul", "at least 1024 weights"),
        ("float[B, 3, 9, 9] x, float[40, 3, 3, 3] W", "Conv", "no kernel supports BfloatConv"),
    ],
)
def test_refusals(inputs, node, reason):
    text = f"({inputs}) => (float[] y) {{ y = {node}(x, W) }}"
    assert_declines(text, reason, "bf16_on_request", options=BF16, oracle=oracle.run_onnxruntime)
