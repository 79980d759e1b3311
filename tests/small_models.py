"""A small text encoder and a small convolutional network, in the decomposed form that exporters emit."""

import numpy as np

from opweld.testing import parse

VOCABULARY, POSITIONS = 50, 128

ENCODER = f"""(int64[batch,length] ids, int64[batch,length] mask,
    float[{VOCABULARY},48] Words, float[{POSITIONS},48] Places, float[48] Gain, float[48] Bias,
    float[48,48] Q, float[48,48] K, float[48,48] V, float[48,48] O,
    float[48,80] Up, float[80] Lift, float[80,48] Down) => (float[] y)
    <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[2] middle = {{1,2}}, int64[4] heads = {{0,0,3,16}},
     int64[3] merged = {{0,0,48}}, int64[1,{POSITIONS}] counting = {{{",".join(map(str, range(POSITIONS)))}}},
     float unit = {{1}}, float low = {{-10000}}, float root = {{4}}, float half = {{0.5}}, float two = {{1.4142135}}> {{
    size = Shape(ids) n = Gather(size, one) at = Slice(counting, zero, n, one)
    words = Gather(Words, ids) places = Gather(Places, at) both = Add(words, places)
    x = LayerNormalization(both, Gain, Bias)
    wide = Unsqueeze(mask, middle) seen = Cast<to=1>(wide) hidden = Sub(unit, seen) penalty = Mul(hidden, low)
    q0 = MatMul(x, Q) q1 = Add(q0, Bias) q2 = Reshape(q1, heads) q = Transpose<perm=[0,2,1,3]>(q2)
    k0 = MatMul(x, K) k1 = Add(k0, Bias) k2 = Reshape(k1, heads) k = Transpose<perm=[0,2,3,1]>(k2)
    v0 = MatMul(x, V) v1 = Add(v0, Bias) v2 = Reshape(v1, heads) v = Transpose<perm=[0,2,1,3]>(v2)
    s0 = MatMul(q, k) s1 = Div(s0, root) s2 = Add(s1, penalty) p = Softmax(s2)
    c0 = MatMul(p, v) c1 = Transpose<perm=[0,2,1,3]>(c0) c = Reshape(c1, merged)
    o0 = MatMul(c, O) o1 = Add(o0, Bias) o2 = Add(o1, x) o = LayerNormalization(o2, Gain, Bias)
    u0 = MatMul(o, Up) u = Add(u0, Lift) g0 = Div(u, two) g1 = Erf(g0) g2 = Add(g1, unit) g3 = Mul(u, g2)
    g = Mul(g3, half) d0 = MatMul(g, Down) d1 = Add(d0, o) y = LayerNormalization(d1, Gain, Bias) }}"""

CONVOLUTIONAL = """(float[batch,3,height,width] x, float[32,3,3,3] First, float[32] Bias, float[32] Gain,
    float[32,1,3,3] Each, float[32,32,3,3] Full, float[32,32,1,1] Mix, float[32,4,2,2] Spread, float[5,32] Classes)
    => (float[] y, float[] map) <float[4] twice = {1,1,2,2}> {
    a0 = Conv<pads=[1,1,1,1], strides=[2,2]>(x, First, Bias) variance = Abs(Gain)
    a1 = BatchNormalization(a0, Gain, Bias, Bias, variance) a = Relu(a1)
    b0 = Conv<pads=[1,1,1,1], group=32>(a, Each, Bias) b = HardSwish(b0)
    c0 = Conv<pads=[1,1,1,1]>(b, Full, Bias) c1 = Add(c0, a) c = Relu(c1)
    s0 = GlobalAveragePool(c) s1 = Conv(s0, Mix, Bias) s2 = HardSigmoid(s1) s = Mul(c, s2)
    m0 = MaxPool<kernel_shape=[2,2]>(s) m1 = Resize(m0, , twice) map = ConvTranspose<strides=[2,2]>(m1, Spread)
    g0 = GlobalAveragePool(s) g = Flatten(g0) y = Gemm<transB=1>(g, Classes) }"""


def build_model(text):
    return parse(text, opset=17).model


def make_tokens(batch, length, seed=0):
    rng = np.random.default_rng(seed)
    mask = np.arange(length) <= rng.integers(0, max(length, 1), (batch, 1))
    return {"ids": rng.integers(0, VOCABULARY, (batch, length)), "mask": mask.astype(np.int64)}


def make_images(batch, height, width, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((batch, 3, height, width), np.float32)}
