"""Decomposed RMSNorm, AddNorm and EmbedNorm."""

import functools

import numpy as np
import pytest
from oracle import run_onnxruntime

from opweld import testing

assert_fuses = functools.partial(testing.assert_fuses, oracle=run_onnxruntime)
assert_declines = functools.partial(testing.assert_declines, oracle=run_onnxruntime)
IDS = {"ids": lambda rng, shape: rng.integers(-9, 9, shape)}


def build_rms_norm(square="Pow(x, two)", divide="n = Div(x, r)", axis=-1, dtype="float", epsilon="tiny"):
    return f"""({dtype}[B,T,37] x, {dtype}[37] G) => ({dtype}[] y) <{dtype} two = {{2}}, {dtype} tiny = {{1e-3}}> {{
        each = Abs(G) p = {square} m = ReduceMean<axes=[{axis}]>(p) e = Add(m, {epsilon}) r = Sqrt(e) {divide}
        y = Mul(G, n) }}"""


@pytest.mark.parametrize("square", ["Pow(x, two)", "Mul(x, x)"])
@pytest.mark.parametrize("divide", ["n = Div(x, r)", "i = Reciprocal(r) n = Mul(x, i)"])
def test_rms_norm(square, divide):
    assert_fuses(build_rms_norm(square, divide), ["RMSNormalization"], ["layer_norm"])


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [({"axis": 1}, "axes must be [-1]; got [1]"), ({"dtype": "double"}, "float64"), ({"epsilon": "each"}, "epsilon")],
)
def test_rms_refusals(overrides, reason):
    assert_declines(build_rms_norm(**overrides), reason, "rms_norm")


@pytest.mark.parametrize("norm", ["LayerNormalization(s, G, C)", "RMSNormalization(s, G)"])
@pytest.mark.parametrize("other", ["B,T,37", "T,37", "37"])
@pytest.mark.parametrize("outputs", ["float[] y", "float[] y, float[] s"])
def test_add_norm(norm, other, outputs):
    text = f"""(float[B,T,37] a, float[{other}] b, float[37] G, float[37] C) => ({outputs})
        {{ s = Add(a, b) y = {norm} }}"""
    assert_fuses(text, ["AddNorm"], ["add_norm"], opset=23)


@pytest.mark.parametrize("width", [1, 15, 16, 100, 1031])
def test_large_mean_retains_precision(width):
    def compute_reference(_, feeds):
        total = (feeds["a"] + feeds["b"]).astype(np.float64)
        return [np.float32((total - total.mean(-1, keepdims=True)) / np.sqrt(total.var(-1, keepdims=True) + 1e-5))]

    text = f"""(float[T,{width}] a, float[T,{width}] b, float[{width}] G) => (float[] y)
        {{ s = Add(a, b) y = LayerNormalization(s, G) }}"""
    values = {"a": lambda rng, shape: rng.normal(300, 1, shape), "G": np.ones(width)}
    assert_fuses(text, ["AddNorm"], values=values, oracle=compute_reference, near_misses=False)


@pytest.mark.parametrize(
    ("outputs", "nodes", "reason"),
    [
        ("float[] y, float[] mean", "y, mean = LayerNormalization(s, g)", "without Mean and InvStdDev; got 2"),
        ("float[] y, float[] s", "h = Abs(g) y = LayerNormalization(s, h)", "must not be computed; got Abs"),
    ],
)
def test_add_norm_refusals(outputs, nodes, reason):
    assert_declines(
        f"(float[T,9] a, float[T,9] b, float[9] g) => ({outputs}) {{ s = Add(a, b) {nodes} }}", reason, "add_norm"
    )


def build_embedding(axis, scale):
    return f"""(int64[B,3] ids, int32[1,3] kinds, float[9,21] Words, float[2,21] Kinds, float[3,21] Positions,
        float[{scale}] G) => (float[] y) {{ w = Gather(Words, ids) k = Gather(Kinds, kinds) a = Add(w, Positions)
        b = Add(k, a) y = LayerNormalization<axis={axis}>(b, G) }}"""


def test_embed_norm():
    assert_fuses(build_embedding(-1, "21"), ["EmbedNorm"], ["embed_norm"], values=IDS)


def test_embed_norm_declines_two_axes():
    assert_declines(build_embedding(1, "3,21"), "axis must be -1; got -2", "embed_norm", values=IDS)


def test_decomposed_instance_norm_channels_last():
    text = """(float[B,T,21] x) => (float[] y) <float tiny = {1e-5}> { t = Transpose<perm=[0,2,1]>(x)
        m = ReduceMean<axes=[2]>(t) d = Sub(t, m) p = Mul(d, d) v = ReduceMean<axes=[2]>(p) e = Add(v, tiny)
        r = Sqrt(e) y = Div(d, r) }"""
    assert_fuses(text, ["Transpose", "LayerNormalization"], ["layer_norm"])
