"""Edge cases that have caused bugs in other graph optimizers. Capitalized inputs are constants."""

from dataclasses import dataclass, field

import numpy as np
import pytest
from oracle import run_onnxruntime

from opweld import SessionOptions
from opweld.testing import assert_equivalent


@dataclass
class Case:
    name: str
    text: str
    opset: int = 17
    values: dict = field(default_factory=dict)
    expected: list | None = None


def format_layer_norm(x, keepdims=1, axis=-1):
    """Returns the nodes of a decomposed layer normalization, whose output is `n`."""
    mean = f"ReduceMean<axes=[{axis}], keepdims={keepdims}>"
    return f"""two = Constant<value=float {{2}}>() eps = Constant<value=float {{1e-5}}>()
        m = {mean}({x}) d = Sub({x}, m) p = Pow(d, two) v = {mean}(p) e = Add(v, eps) r = Sqrt(e) n = Div(d, r)"""


def merge_heads(a, b, target, perm="0,2,1,3"):
    """MatMul, Transpose, Reshape."""
    return f"""(float[{a}] a, float[{b}] b) => (float[] y) <int64[{target.count(",") + 1}] s = {{{target}}}>
        {{ m = MatMul(a, b) t = Transpose<perm=[{perm}]>(m) y = Reshape(t, s) }}"""


POSITIVE = np.linspace(0.5, 2, 16, dtype=np.float32)

# fmt: off
CASES = [
    # MatMul, Transpose, Reshape
    Case("reshape target holds 0 and -1", merge_heads("2,4,5,7", "2,4,7,8", "0,0,-1")),
    Case("batch dimensions broadcast both ways", merge_heads("2,1,5,7", "1,4,7,8", "0,0,32")),
    Case("operands differ in rank", merge_heads("2,4,5,7", "7,8", "2,5,32")),
    Case("reshape is no merge of heads", merge_heads("2,4,5,7", "2,4,7,8", "2,20,8")),
    Case("head split holds -1", """(float[2,16,115,115] p, float[2,115,1024] v) => (float[] y)
        <int64[4] s = {0,0,-1,64}> { r = Reshape(v, s) t = Transpose<perm=[0,2,1,3]>(r) y = MatMul(p, t) }"""),
    Case("matmul is also a graph output", """(float[2,4,5,7] a, float[2,4,7,8] b) => (float[] y, float[] m)
        <int64[3] s = {0,0,32}> { m = MatMul(a, b) t = Transpose<perm=[0,2,1,3]>(m) y = Reshape(t, s) }"""),
    Case("identity transpose", """(float[4,4] x, float[4,5] W, float[5] B) => (float[] y)
        { t = Transpose<perm=[0,1]>(x) m = MatMul(t, W) y = Add(m, B) }"""),
    # Fully connected
    Case("addend broadcasts the matmul output", """(float[3,3] x, float[3,1] W, float[1,4] B) => (float[] y)
        { m = MatMul(x, W) y = Add(m, B) }"""),
    Case("one-element scale raises the rank", """(float[2,3] x, float[3,4] W, float[1,1,1] S) => (float[] y)
        { m = MatMul(x, W) y = Mul(m, S) }"""),
    Case("batched constant weights", """(float[18,1,1] x, float[18,1,80] W) => (float[] y) { y = MatMul(x, W) }"""),
    Case("two activations in a row", """(float[3,2] x, float[2,3] W, float[1,3] B) => (float[] y)
        { m = MatMul(x, W) a = Add(B, m) t = Tanh(a) y = Sigmoid(t) }"""),
    Case("rank-4 input that is not N,C,1,1", """(float[2,3,4,5] x, float[5,6] W, float[6] B) => (float[] y)
        { m = MatMul(x, W) a = Add(m, B) y = Relu(a) }"""),
    Case("Gemm with beta, then BatchNormalization",
        """(float[4,8] x, float[8,16] W, float[16] C, float[16] S, float[16] B, float[16] M, float[16] V) => (float[] y)
        { g = Gemm<alpha=0.5, beta=2.0>(x, W, C) y = BatchNormalization(g, S, B, M, V) }""",
        values={"V": POSITIVE}),
    # Reshape, Squeeze, layout
    Case("allowzero on an empty tensor", """(float[0,8,2] x) => (float[] y)
        <int64[3] a = {4,2,-1}, int64[3] b = {0,0,4}>
        { r = Reshape(x, a) y = Reshape<allowzero=1>(r, b) }"""),
    Case("reshape reads a convolution's layout", """(float[2,3,5,7] x, float[12,3,1,1] W) => (float[] y)
        <int64[3] s = {0,6,-1}> { c = Conv(x, W) y = Reshape(c, s) }"""),
    Case("squeeze without axes after a convolution", """(float[1,3,1,7] x, float[12,3,1,1] W) => (float[] y)
        { c = Conv(x, W) y = Squeeze(c) }"""),
    Case("Shape after a layout change", """(float[1,5,7,3] x, float[4,3,1,1] W) => (int64[] y)
        { t = Transpose<perm=[0,3,1,2]>(x) c = Conv(t, W) y = Shape(c) }"""),
    # Normalization, attention
    Case("mean without keepdims is no LayerNorm", f"""(float[4,4] x, float[4] G, float[4] B) => (float[] y)
        {{ {format_layer_norm("x", keepdims=0)} g = Mul(n, G) y = Add(g, B) }}"""),
    Case("residual sum is an output too",
        """(float[2,3,8] a, float[2,3,8] b, float[8] G, float[8] B) => (float[] y, float[] s)
        { s = Add(a, b) y = LayerNormalization(s, G, B) }"""),
    Case("float64 through a fusable pattern", """(double[2,4] x, double[4,3] W, double[3] B) => (double[] y)
        { m = MatMul(x, W) a = Add(m, B) s = Sigmoid(a) y = Mul(a, s) }"""),
    Case("fully masked query",
        """(float[1,2,3,4] q, float[1,2,4,3] k, float[1,2,3,4] v, float[1,1,3,3] mask) => (float[] y)
        { s = MatMul(q, k) m = Add(s, mask) p = Softmax<axis=-1>(m) y = MatMul(p, v) }""",
        values={"mask": np.float32([[[[1, 1, 1], [1, 0, 1], [1, 0, 0]]]]) * np.finfo(np.float32).min}),
    Case("opset-11 Softmax flattens from its axis",
        """(float[2,3,4] x) => (float[] y) { y = Softmax<axis=1>(x) }""", 11),
    # Convolution
    Case("residual is larger than the convolution",
        """(float[1,8,1,1] x, float[8,8,1,1] W, float[1,8,6,6] r) => (float[] y)
        { c = Conv(x, W) y = Add(c, r) }"""),
    Case("residual is read again afterwards", """(float[1,16,8,8] x, float[16,16,3,3] W) => (float[] y)
        { r = Relu(x) c = Conv<pads=[1,1,1,1]>(r, W) a = Add(c, r) y = Mul(a, r) }"""),
    Case("shift before a padded convolution", """(float[1,8,6,6] x, float[1] S, float[8,8,3,3] W) => (float[] y)
        { a = Add(x, S) y = Conv<pads=[1,1,1,1]>(a, W) }"""),
    Case("grouped ConvTranspose, then BatchNormalization",
        """(float[1,16,1,10] x, float[16,8,1,5] W, float[16] S, float[16] B, float[16] M, float[16] V) => (float[] y)
        { c = ConvTranspose<group=2>(x, W) y = BatchNormalization(c, S, B, M, V) }""", values={"V": POSITIVE}),
    Case("zero Pad before MaxPool", """(float[1,1,4,4] x) => (float[] y) <int64[8] p = {0,0,1,1,0,0,1,1}>
        { z = Pad(x, p) y = MaxPool<kernel_shape=[3,3], strides=[3,3]>(z) }""",
        values={"x": -POSITIVE.reshape(1, 1, 4, 4)}),
    # Integers
    Case("u8 x s8 sums exceed 16 bits", """(uint8[1,4] x, int8[4,1] W) => (int32[] y) { y = MatMulInteger(x, W) }""",
        values={"x": np.full((1, 4), 255, np.uint8), "W": np.full((4, 1), 127, np.int8)},
        expected=[np.int32([[4 * 255 * 127]])]),
]
# fmt: on


@pytest.mark.parametrize("pass_set", ["default", "onednn", "none"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_matches_oracle(case, pass_set):
    oracle = (lambda *_: case.expected) if case.expected else run_onnxruntime
    options = SessionOptions(pass_set=pass_set)
    assert_equivalent(case.text, opset=case.opset, values=case.values, options=options, oracle=oracle)
