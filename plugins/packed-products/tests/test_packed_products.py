import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld_native as native
from opweld import testing

SETTINGS = {"plugins": ["packed-products", "matmul-transpose-reshape"], "oracle": run_onnxruntime, "near_misses": False}
MATMUL_GRAPH = "(float[n,m] a, float[m,w] b) => (float[] y) { y = MatMul(a, b) }"
# These exceed a register tile, a panel, a k block and a row block.
SIZES = [{"n": n, "m": m, "w": w} for n, m, w in [(1, 1, 1), (5, 3, 32), (7, 530, 131), (50, 70, 64), (201, 33, 1)]]

requires_simd = pytest.mark.skipif(
    native.instruction_set() == "baseline", reason="the kernels require AVX2, AVX-512 or NEON"
)


@requires_simd
@pytest.mark.parametrize("shapes", ["n,m m,w", "3,n,m 3,m,w", "2,1,n,m 3,m,w", "n,m 4,m,w", "3,n,m m,w"])
def test_matmul(shapes):
    a, b = shapes.split()
    text = f"(float[{a}] a, float[{b}] b) => (float[] y) {{ y = MatMul(a, b) }}"
    testing.assert_fuses(text, {}, ["packed_matmul"], sizes=SIZES, **SETTINGS)


@requires_simd
@pytest.mark.parametrize("perm", ["0,2,1", "1,0,2", "2,0,1"])
def test_transposed_operands_and_result(perm):
    text = f"""(float[3,m,n] a, float[w,3,m] b) => (float[] y) {{ s = Transpose<perm=[0,2,1]>(a)
        t = Transpose<perm=[1,2,0]>(b) p = MatMul(s, t) u = Transpose<perm=[{perm}]>(p) y = Relu(u) }}"""
    testing.assert_fuses(text, ["FusedMatMul + relu"], ["packed_matmul"], sizes=SIZES, **SETTINGS)


@requires_simd
def test_reversed_and_repeated_operands():
    text = """(float[n,m] a, float[1,w] b) => (float[] y)
        <int64[1] back = {-1}, int64[1] far = {-9999}, int64[1] o = {0}>
        { r = Slice(a, back, far, o, back) s = Shape<start=1>(a) t = Concat<axis=0>(s, back) u = Abs(t)
          e = Expand(b, u) y = MatMul(r, e) }"""
    testing.assert_fuses(text, {}, ["packed_matmul"], sizes=SIZES, **SETTINGS)


@requires_simd
def test_zero_k_gives_zeros():
    settings = SETTINGS | {"oracle": lambda _model, _feeds: [np.zeros((2, 3), np.float32)]}
    testing.assert_fuses(MATMUL_GRAPH, {}, ["packed_matmul"], sizes=[{"n": 2, "m": 0, "w": 3}], **settings)


@requires_simd
def test_einsum():
    text = '(float[2,n,3,m] a, float[2,w,3,m] b) => (float[] y) { y = Einsum<equation="bihd,bjhd->bhij">(a, b) }'
    testing.assert_fuses(text, ["Einsum"], ["packed_einsum"], sizes=SIZES, **SETTINGS)


@requires_simd
def test_recurrent():
    text = "(float[t,n,5] x, float[1,12,5] W, float[1,12,3] R) => (float[] y) { y = LSTM<hidden_size=3>(x, W, R) }"
    testing.assert_fuses(text, ["LSTM"], ["packed_recurrent"], **SETTINGS)


@pytest.mark.onednn
def test_fallback_to_onednn_without_avx2(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr(native._native, "instruction_set", lambda: "baseline")
    testing.assert_declines(MATMUL_GRAPH, "only with AVX2 or AVX-512", by="packed_matmul", **SETTINGS)
