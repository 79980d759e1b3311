"""Decomposed rotary embeddings as exporters emit them, and the ONNX RotaryEmbedding operator."""

import functools
import itertools

import pytest
from oracle import run_onnxruntime

from opweld import testing

assert_fuses = functools.partial(testing.assert_fuses, oracle=run_onnxruntime, opset=23)
CONSTANTS = """<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] half = {19}, int64[1] full = {38},
    int64[1] far = {9999}, int64[1] last = {-1}, int64[4] flat = {0,0,0,38}>"""
HALVES = "a = Slice(x, zero, half, last) b = Slice(x, half, far, last)"
INTERLEAVED = "a = Slice(x, zero, far, last, two) b = Slice(x, one, far, last, two)"
CONCATENATED = "{2} = Concat<axis=-1>({0}, {1})"
STACKED = "u = Unsqueeze({0}, last) v = Unsqueeze({1}, last) w = Concat<axis=-1>(u, v) {2} = Reshape(w, flat)"
LAYOUTS = [(HALVES, CONCATENATED), ("a, b = Split<axis=3, num_outputs=2>(x)", CONCATENATED), (INTERLEAVED, STACKED)]


def build_rotate_half(parts=HALVES, join=CONCATENATED, result="y"):
    return f"{parts} n = Neg(b) {join.format('n', 'a', 't')} p = Mul(x, cos) q = Mul(t, sin) {result} = Add(p, q)"


def build_graph(nodes, table="B,1,T,38", x="float[B,3,T,38] x"):
    return f"({x}, float[{table}] cos, float[{table}] sin) => (float[] y) {CONSTANTS} {{ {nodes} }}"


@pytest.mark.parametrize(("parts", "join"), LAYOUTS)
def test_rotate_half_form(parts, join):
    assert_fuses(build_graph(build_rotate_half(parts, join)), ["Rotate"], ["rotate"])


@pytest.mark.parametrize(("parts", "join"), LAYOUTS)
def test_separately_computed_halves(parts, join):
    nodes = f"""{parts} ac = Mul(a, cos) bs = Mul(b, sin) bc = Mul(cos, b) as = Mul(a, sin) l = Sub(ac, bs)
        r = Add(as, bc) {join.format("l", "r", "y")}"""
    assert_fuses(build_graph(nodes, "T,19"), ["Rotate"])


def test_partial_rotation():
    nodes = f"""x = Slice(head, zero, full, last) rest = Slice(head, full, far, last) {build_rotate_half(result="z")}
        y = Concat<axis=3>(z, rest)"""
    assert_fuses(build_graph(nodes, x="float[B,3,T,45] head"), ["Rotate"])


@pytest.mark.parametrize(
    ("interleaved", "rotary_dim", "shape"), [*itertools.product([0, 1], [0, 6], ["B,3,T,38", "B,T,114"])]
)
@pytest.mark.parametrize("positions", [False, True])
def test_onnx_rotary_embedding(interleaved, rotary_dim, shape, positions):
    table = f"{50 if positions else 'B,T'},{(rotary_dim or 38) // 2}"
    call = f"""y = RotaryEmbedding<interleaved={interleaved}, rotary_embedding_dim={rotary_dim}, num_heads=3>(
        x, cos, sin{", position_ids" * positions})"""
    text = build_graph(call, table, f"float[{shape}] x, int64[B,T] position_ids")
    values = {"position_ids": lambda rng, shape: rng.integers(0, 50, shape)}
    assert_fuses(text, {"Rotate": 1, "RotaryEmbedding": 0}, values=values, near_misses=False)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (build_graph(build_rotate_half(), "B,3,T,38", "float[B,1,T,38] x"), "cos and sin must broadcast to"),
        (build_graph(build_rotate_half(result="z") + " y = Floor(z)"), "the last bit"),
        (
            build_graph(build_rotate_half("a = Slice(x, zero, one, last) b = Slice(x, one, far, last)")),
            "must be the halves",
        ),
    ],
)
def test_refusals(text, reason):
    testing.assert_declines(text, reason, "rotary_fuse", oracle=run_onnxruntime, opset=23)
