"""One query for each sequence needs no projection of the keys and values."""

import numpy as np
import pytest
from oracle import run_onnxruntime

from opweld import testing

REASSOCIATED = {"JoinedFC": 0, "MatMul": 2}
NAN_GUARD = "n = IsNaN(p) w = Where(n, zero, p)"


def build_layer(
    queries="x", after="w = Identity(p)", head="y = Gather<axis=1>(o, first)", size=32, scores="Add(s, mask)"
):
    return f"""(float[B,T,20] x, float[B,1,20] probe, float[B,1,1,T] mask, float[20,{3 * size}] Q,
        float[20,{3 * size}] K, float[20,21] V, float[{3 * size}] C, float[21] D) => (float[] y)
        <int64[4] split = {{0,0,3,{size}}}, int64[4] narrow = {{0,0,3,7}}, int64 first = {{0}}, float zero = {{0}}> {{
        q1 = MatMul({queries}, Q) q2 = Reshape(q1, split) q = Transpose<perm=[0,2,1,3]>(q2)
        k0 = MatMul(x, K) k1 = Add(k0, C) k2 = Reshape(k1, split) k = Transpose<perm=[0,2,3,1]>(k2)
        v0 = MatMul(x, V) v1 = Add(v0, D) v2 = Reshape(v1, narrow) v = Transpose<perm=[0,2,1,3]>(v2)
        s = MatMul(q, k) m = {scores} p = Softmax(m) {after} c = MatMul(w, v) o = Transpose<perm=[0,2,1,3]>(c)
        {head} }}"""


def draw_small_weights(rng, shape):
    return rng.normal(0, 0.1, shape)


def draw_padding_mask(rng, shape):
    """The last sequence is fully masked."""
    lengths = np.append(rng.integers(1, shape[-1] + 1, shape[0] - 1), 0).reshape(-1, 1, 1, 1)
    return np.where(np.arange(shape[-1]) < lengths, 0, -np.inf)


VALUES = {"Q": draw_small_weights, "K": draw_small_weights, "mask": draw_padding_mask}


@pytest.mark.parametrize("after", ["w = Identity(p)", NAN_GUARD])
@pytest.mark.parametrize("overrides", [{}, {"queries": "probe", "head": "y = Identity(o)"}], ids=["picked", "pooling"])
def test_projections_are_reassociated(overrides, after):
    testing.assert_fuses(
        build_layer(after=after, **overrides),
        REASSOCIATED,
        oracle=run_onnxruntime,
        values=VALUES,
        near_misses=after == NAN_GUARD,
    )


def test_empty_key_sequence():
    text = build_layer("probe", head="y = Identity(o)")
    testing.assert_fuses(text, REASSOCIATED, values={"Q": draw_small_weights}, sizes=[{"T": 0}], near_misses=False)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"size": 8}, "at least 32; got 8"),
        ({"size": 31}, "at least 32; got 31"),
        ({"scores": "Equal(mask, zero) f = Where(m, s, zero)"}, "depend on the key bias"),
    ],
)
def test_refusals(overrides, reason):
    text = build_layer(**overrides).replace("zero) p = Softmax(m)", "zero) p = Softmax(f)")
    testing.assert_declines(text, reason, "attention_one_query", oracle=run_onnxruntime, values=VALUES)
