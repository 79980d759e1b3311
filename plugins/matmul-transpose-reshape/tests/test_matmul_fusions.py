"""Matmuls that read and write through strides."""

import functools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import run_onnxruntime

from opweld import SessionOptions, testing

ONEDNN = {"options": SessionOptions(pass_set="onednn"), "oracle": run_onnxruntime}
assert_fuses = functools.partial(testing.assert_fuses, **ONEDNN)
assert_declines = functools.partial(testing.assert_declines, **ONEDNN)


@pytest.mark.parametrize(
    ("a", "b", "kernel"),
    [
        ("B,4,M,7", "B,4,7,8", "simple_matmul"),
        ("B,1,M,7", "1,4,7,8", "strided_matmul"),
        ("1,4,M,7", "B,1,7,8", "strided_matmul"),
        ("M,7", "B,4,7,8", "strided_matmul"),
    ],
)
@pytest.mark.parametrize("target", ["0,0,-1", "0,-1,32"])
def test_head_merge(a, b, kernel, target):
    text = f"""(float[{a}] a, float[{b}] b) => (float[] y) <int64[3] s = {{{target}}}>
        {{ m = MatMul(a, b) t = Transpose<perm=[0,2,1,3]>(m) y = Reshape(t, s) }}"""
    assert_fuses(text, ["FusedMatMul"], [kernel])


@pytest.mark.parametrize("target", ["size = Shape<end=2>(t) s = Concat<axis=0>(size, width)", "s = Identity(shape)"])
def test_dynamic_reshape_target(target):
    text = f"""(float[B,4,M,7] a, float[B,4,7,8] b, int64[3] shape) => (float[] y) <int64[1] width = {{32}}>
        {{ m = MatMul(a, b) t = Transpose<perm=[0,2,1,3]>(m) {target} y = Reshape(t, s) }}"""
    assert_fuses(text, ["FusedMatMul"], values={"shape": [0, -1, 32]})


def test_head_split():
    text = """(float[2,16,115,115] p, float[2,115,1024] v) => (float[] y) <int64[4] s = {0,0,-1,64}>
        { r = Reshape(v, s) t = Transpose<perm=[0,2,1,3]>(r) y = MatMul(p, t) }"""
    assert_fuses(text, ["FusedMatMul"], ["simple_matmul"], near_misses=False)


def test_both_operands_with_scales_and_post_ops():
    text = """(float[B,M,12] q, float[B,N,12] k, float[B,1,1,N] mask) => (float[] y)
        <int64[4] s = {0,0,3,4}, float half = {0.5}, float three = {3}> {
        q1 = Reshape(q, s) q2 = Transpose<perm=[0,2,1,3]>(q1) q3 = Mul(q2, half)
        k1 = Reshape(k, s) k2 = Transpose<perm=[0,2,3,1]>(k1)
        m = MatMul(q3, k2) d = Div(m, three) a = Add(d, mask) y = Tanh(a) }"""
    assert_fuses(text, ["FusedMatMul + add + tanh"], ["simple_matmul"])


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.permutations(range(4)), min_size=3, max_size=3), st.lists(st.booleans(), min_size=4, max_size=4))
def test_random_permutations(perms, is_unit_dim):
    batches = [[1 if is_unit_dim[offset + axis] else size for axis, size in enumerate([2, 3])] for offset in (0, 2)]
    operand_shapes = [[*batches[0], 5, 7], [*batches[1], 7, 11]]
    a, b = ([shape[perm.index(axis)] for axis in range(4)] for shape, perm in zip(operand_shapes, perms, strict=False))
    text = f"""(float{a} a, float{b} b) => (float[] y) {{ p = Transpose<perm={perms[0]}>(a)
        q = Transpose<perm={perms[1]}>(b) m = MatMul(p, q) y = Transpose<perm={perms[2]}>(m) }}"""
    assert_fuses(text, ["FusedMatMul"], near_misses=False)


@pytest.mark.parametrize(
    ("inputs", "nodes", "reason"),
    [
        ("float[B,3,7] a, float[C,7,5] b", "y = MatMul(a, b)", "may broadcast"),
        ("float[2,3,7] a, float[7] b", "y = MatMul(a, b)", "must have rank >= 2; got 3 and 1"),
        ("float[3,7] a, float[7,5] b", "m = MatMul(a, b) y = Mul(m, tiny)", "between 1e-12 and 1e12; got 1e-20"),
        ("float[5,7] a, float[7,5] b", "m = MatMul(a, b) t = Transpose(m) y = Sub(t, m)", "another consumer"),
    ],
)
def test_refusals(inputs, nodes, reason):
    sizes = [{"B": 2, "C": 1}] if "C" in inputs else [{}]
    assert_declines(f"({inputs}) => (float[] y) <float tiny = {{1e-20}}> {{ {nodes} }}", reason, sizes=sizes)


@pytest.mark.parametrize(
    "view", [lambda x: x, np.asfortranarray, lambda x: x[..., ::-1], lambda x: np.broadcast_to(x[..., :1, :], x.shape)]
)
@pytest.mark.parametrize("sizes", [(1, 301, 67, 5), (3, 7, 129, 203), (9, 1, 40, 1), (2, 5, 1, 3), (2, 3, 0, 4)])
def test_simple_matmul_strides_and_thread_partitions(view, sizes):
    batch, rows, k, columns = sizes
    model = testing.parse("(float[B,M,K] a, float[B,K,N] b) => (float[] y) { y = MatMul(a, b) }").model
    runner = testing.Runner(model, options=SessionOptions(2, "onednn"))
    assert [step.kernel for step in runner.report.steps] == ["simple_matmul"]
    rng = np.random.default_rng(0)
    a, b = (view(rng.integers(-9, 9, (batch, *shape)).astype(np.float32)) for shape in [(rows, k), (k, columns)])
    np.testing.assert_array_equal(runner.run({"a": a, "b": b})[0], a @ b, strict=True)
