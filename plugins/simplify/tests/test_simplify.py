"""Folding, shape arithmetic, no-ops, duplicates and spellings."""

import functools

import pytest
from oracle import run_onnxruntime

from opweld import testing

assert_fuses = functools.partial(testing.assert_fuses, plugins=["simplify"], oracle=run_onnxruntime)
assert_declines = functools.partial(testing.assert_declines, plugins=["simplify"], oracle=run_onnxruntime)

CONSTANTS = """<float half = {0.5}, float one = {1}, float two = {2}, float three = {3}, float six = {6},
    float zero = {0}, float root = {1.4142135}, float weight = {0.044715}, float scale = {0.7978846},
    float tiny = {1e-5}, int64[1] last = {-1}, int64[2] huge = {2000,2000}>"""


def make_graph(nodes):
    return f"(float[B,T,7] x, float[7] G, float[7] C) => (float[] y) {CONSTANTS} {{ {nodes} }}"


def make_layer_norm(axis):
    return f"""m = ReduceMean<axes=[{axis}]>(x) d = Sub(x, m) p = Pow(d, two) v = ReduceMean<axes=[{axis}]>(p)
        e = Add(v, tiny) r = Sqrt(e) n = Div(d, r) g = Mul(n, G) y = Add(g, C)"""


@pytest.mark.parametrize(
    ("nodes", "steps"),
    [
        ("a = Abs(G) b = Mul(a, C) y = Add(x, b)", ["Add"]),
        ("a = Abs(x) b = Abs(x) y = Sub(a, b)", ["Abs", "Sub"]),
        ("a = Mul(x, one) b = Cast<to=1>(a) c = Dropout(b) d = Transpose(c) e = Transpose(d) y = Abs(e)", ["Abs"]),
        ("s = Shape<end=1>(x) t = Concat<axis=0>(s, last) y = Reshape(x, t)", ["Reshape"]),
        ("p = Constant<value=int64[6]{0,0,0,0,0,0}>() a = Pad(x, p) y = Abs(a)", ["Abs"]),
        ('s = Shape(x) a = Resize<mode="linear">(x, , , s) y = Abs(a)', ["Abs"]),
        ("y = Div(x, three)", ["Mul"]),
        ("d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)", ["Gelu"]),
        (
            "p = Pow(x, three) w = Mul(p, weight) s = Add(x, w) u = Mul(s, scale) t = Tanh(u) a = Add(t, one)"
            " h = Mul(x, half) y = Mul(h, a)",
            ["Gelu"],
        ),
        ("s = Sigmoid(x) y = Mul(s, x)", ["Swish"]),
        ("a = Add(x, three) c = Clip(a, zero, six) m = Mul(x, c) y = Div(m, six)", ["HardSwish"]),
        ("s = Softplus(x) t = Tanh(s) y = Mul(x, t)", ["Mish"]),
        (make_layer_norm(-1), ["LayerNormalization"]),
        ("m = ReduceMax<axes=[-1]>(x) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last) y = Div(e, s)", ["Softmax"]),
    ],
)
def test_rewrites(nodes, steps):
    assert_fuses(make_graph(nodes), steps)


def test_resize_with_fractional_scale_and_equal_size_is_retained():
    """ONNX Runtime copies such a tensor, against the specification."""
    assert_fuses(make_graph("s = Constant<value=float[3]{1,1,1.1}>() y = Resize(x, , s)"), ["Resize"], oracle=None)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (make_layer_norm(1), "not over the last axes"),
        ("d = Div(x, three) y = Floor(d)", "the last bit of the result may matter"),
        ("m = ReduceMax<axes=[1]>(x) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last) y = Div(e, s)", "same axis"),
        ("big = Expand(one, huge) total = ReduceMax<keepdims=0>(big) y = Add(x, total)", "more than"),
    ],
)
def test_refusals(nodes, reason):
    assert_declines(make_graph(nodes), reason)


def make_group_norm(channels):
    return f"""(float[B,{channels},H,5] x, float[3] G, float[3] C) => (float[] y) <int64[3] split = {{0,3,-1}}> {{
        groups = Reshape(x, split)  n = InstanceNormalization<epsilon=0.01>(groups, G, C)
        s = Shape(x)  y = Reshape(n, s)
    }}"""


def test_group_norm():
    assert_fuses(make_group_norm(12), ["GroupNormalization"], ["group_norm"])
    assert_declines(make_group_norm(4), "not of channels", sizes=[{"B": 2, "H": 6}])


def test_shape_consumer_does_not_block_conv_fusion():
    text = """(float[B,3,H,W] x, float[5,3,1,1] K) => (float[] y, int64[4] sizes) {
        c = Conv<strides=[2,2]>(x, K)  s = Sigmoid(c)  y = Mul(c, s)  sizes = Shape(y)
    }"""
    assert_fuses(text, ["FusedConv + swish", "Dimensions"], plugins=["simplify", "conv"])
