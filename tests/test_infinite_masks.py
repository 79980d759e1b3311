"""Padded attention with masks of -inf has NaN exactly where ONNX Runtime has it."""

import itertools

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
from opweld.testing import parse

MASKS = {
    "keys": "visible = Identity(real)",
    "causal": "near = LessOrEqual(key, query) visible = And(real, near)",
    "window": "gap = Sub(query, key) size = Abs(gap) near = LessOrEqual(size, step) visible = And(real, near)",
    "queries and keys": "rows = Transpose<perm=[0,1,3,2]>(real) visible = And(real, rows)",
}
SCORES = "kt# = Transpose<perm=[0,1,3,2]>(k#) s# = MatMul(q#, kt#) "
ATTENTIONS = {
    "additive": SCORES + "m# = Add(s#, addend) p# = Softmax(m#) c# = MatMul(p#, v#)",
    "selected": SCORES + "m# = Where(visible, s#, fill) p# = Softmax(m#) c# = MatMul(p#, v#)",
    "guarded": SCORES
    + "m# = Add(s#, addend) p# = Softmax(m#) n# = IsNaN(p#) g# = Where(n#, zero, p#) c# = MatMul(g#, v#)",
    "operator": "e# = Expand(addend, grid) c# = Attention(q#, k#, v#, e#)",
}
OUTPUTS = {
    "every token": "y = Identity(x2)",
    "first token": "y = Gather<axis=1>(x2, start)",
    "masked sum": "f = Cast<to=1>(mask) g = Unsqueeze(f, third) h = Mul(x2, g) y = ReduceSum(h, second)",
    "selected tokens": "f = Cast<to=9>(mask) g = Unsqueeze(f, third) y = Where(g, x2, zero)",
}


def create_model(mask, attention, output):
    projections = " ".join(
        f"{name}a# = MatMul(x#, {name.upper()}) {name}b# = Reshape({name}a#, split) "
        f"{name}# = Transpose<perm=[0,2,1,3]>({name}b#)"
        for name in "qkv"
    )
    layer = f"""{projections} {ATTENTIONS[attention]} t# = Transpose<perm=[0,2,1,3]>(c#) u# = Reshape(t#, merge)
        r# = Add(u#, x#) x@ = LayerNormalization(r#, Gain)"""
    layers = " ".join(layer.replace("#", str(index)).replace("@", str(index + 1)) for index in range(2))
    text = f"""(float[B,T,12] x0, int64[B,T] mask, float[12,12] Q, float[12,12] K, float[12,12] V, float[12] Gain)
        => (y)
        <int64[4] split = {{0,0,3,4}}, int64[3] merge = {{0,0,12}}, int64[2] middle = {{1,2}}, int64 start = {{0}},
         int64 step = {{1}}, int64[1] second = {{1}}, int64[1] third = {{2}}, float fill = {{-inf}},
         float zero = {{0}}> {{
        shape = Shape(mask) count = Gather(shape, step) key = Range(start, count, step) query = Unsqueeze(key, second)
        length = Shape<start=1>(mask) grid = Concat<axis=0>(length, length)
        expanded = Unsqueeze(mask, middle) real = Cast<to=9>(expanded) {MASKS[mask]} addend = Where(visible, zero, fill)
        {layers} {OUTPUTS[output]} }}"""
    return parse(text, opset=23, values=dict.fromkeys("QKV", lambda rng, shape: rng.normal(0, 0.3, shape))).model


def generate_requests():
    """Sequences without padding, padded on the right, on the left and on both sides, and all padding."""
    rng = np.random.default_rng(0)
    for length in (1, 4, 53):
        index = np.arange(length)
        low, high = length // 3, length - length // 2
        mask = np.int64([index >= 0, index < high, index >= low, (index >= low) & (index < high), index < 0])
        for rows in (mask, mask[1:2], mask[2:3]):
            yield {"x0": rng.standard_normal((*rows.shape, 12), np.float32), "mask": rows}


@pytest.mark.parametrize(("mask", "attention", "output"), list(itertools.product(MASKS, ATTENTIONS, OUTPUTS)))
def test_nan_positions_match_onnxruntime(mask, attention, output):
    model = create_model(mask, attention, output)
    sessions = {name: opweld.InferenceSession(model, opweld.SessionOptions(1, name)) for name in ("none", "default")}
    for feeds in generate_requests():
        (expected,) = run_onnxruntime(model, feeds)
        for name, session in sessions.items():
            (actual,) = session.run(None, feeds)
            np.testing.assert_allclose(actual, expected, 1e-3, 1e-3, err_msg=f"pass set {name}, mask {feeds['mask']}")
