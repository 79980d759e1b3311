"""Decomposed attention as exporters emit it, and the ONNX Attention operator."""

import functools
import itertools
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import run_onnxruntime

from opweld import testing

assert_fuses = functools.partial(testing.assert_fuses, oracle=run_onnxruntime, opset=18)
FUSED = {"FusedAttention": 1, "Softmax": 0, "MatMul": 0, "FusedMatMul": 0}
CACHED = FUSED | {"FusedAttention": 0, "CachedAttention": 1}
LOWEST = float(np.finfo(np.float32).min)
CONSTANTS = f"""<float lowest = {{{LOWEST}}}, float old = {{-10000}}, float neg_inf = {{-inf}}, float zero = {{0}},
    float one = {{1}}, float root = {{2.5}}, int64 start = {{0}}, int64 step = {{1}}, int64 two = {{2}},
    int64[1] last = {{1}}, int64[1] third = {{2}}>"""
SIZES = [{"B": 2, "T": 5, "S": 7}, {"B": 1, "T": 1, "S": 70}, {"B": 4, "T": 61, "S": 131}]
POSITIONS = """qs = Shape(q) ks = Shape(k) t = Gather(qs, two) s = Gather(ks, two) rows = Range(start, t, step)
    query = Unsqueeze(rows, last) key = Range(start, s, step) grid = Concat<axis=0>(tv, sv)"""
POSITIONS = "tv = Shape<start=2, end=3>(q) sv = Shape<start=2, end=3>(k) " + POSITIONS

MASKINGS = {
    "none": "m = Identity(p)",
    "additive": "a = Where(unmasked, zero, lowest) m = Add(p, a)",
    "small constant": "a = Where(unmasked, zero, old) m = Add(a, p)",
    "selected": "m = Where(unmasked, p, lowest)",
    "filled": "hidden = Not(unmasked) m = Where(hidden, old, p)",
    "position bias": "a = Where(unmasked, zero, lowest) b = Add(p, bias) m = Add(b, a)",
    "bias within the mask": "a = Where(unmasked, zero, lowest) b = Add(bias, a) m = Add(p, b)",
    "spread over queries": f"{POSITIONS} e = Expand(unmasked, grid) a = Where(e, zero, lowest) m = Add(p, a)",
    "causal": f"{POSITIONS} c = LessOrEqual(key, query) a = Where(c, zero, lowest) m = Add(p, a)",
    "causal, negated": f"{POSITIONS} c = Greater(key, query) a = Where(c, lowest, zero) m = Add(p, a)",
    "strictly causal": f"{POSITIONS} c = Greater(query, key) a = Where(c, zero, lowest) m = Add(p, a)",
    "causal, padded": f"""{POSITIONS} c = LessOrEqual(key, query) d = And(c, unmasked)
        a = Where(d, zero, lowest) m = Add(p, a)""",
    "upper triangle": f"{POSITIONS} e = Expand(lowest, grid) a = Trilu(e, step) m = Add(p, a)",
    "lower triangle": f"""{POSITIONS} e = Expand(one, grid) l = Trilu<upper=0>(e) c = Equal(l, zero)
        a = Where(c, neg_inf, zero) m = Add(p, a)""",
    "band": f"""{POSITIONS} g = Sub(query, key) b = Abs(g) c = LessOrEqual(b, two)
        a = Where(c, zero, lowest) m = Add(p, a)""",
    "band, padded": f"""{POSITIONS} g = Sub(key, query) b = Abs(g) c = Greater(b, two) n = Not(unmasked) d = Or(c, n)
        a = Where(d, lowest, zero) m = Add(p, a)""",
    "causal window": f"""{POSITIONS} c = LessOrEqual(key, query) g = Sub(query, two) b = Greater(key, g) d = And(c, b)
        a = Where(d, zero, neg_inf) m = Add(p, a)""",
    "window over causal": f"""{POSITIONS} c = LessOrEqual(key, query) i = Where(c, zero, lowest) g = Sub(query, key)
        b = GreaterOrEqual(g, two) a = Where(b, lowest, i) m = Add(p, a)""",
    "window by a triangle": f"{POSITIONS} e = Expand(lowest, grid) b = Neg(two) a = Trilu<upper=0>(e, b) m = Add(p, a)",
    "capped": "d = Div(p, root) h = Tanh(d) m = Mul(h, root)",
}


def build_attention(masking, after="y = MatMul(w, v)", softmax="Softmax", outputs="float[] y", dtype="float"):
    return f"""({dtype}[B,3,T,10] q, {dtype}[B,3,S,10] k, {dtype}[B,3,S,19] v, bool[B,1,1,S] unmasked,
        float[1,3,T,S] bias) => ({outputs}) {CONSTANTS} {{ kt = Transpose<perm=[0,1,3,2]>(k)
        raw = MatMul(q, kt) r = CastLike(root, raw) p = Div(raw, r) {masking} w = {softmax}(m) {after} }}"""


@pytest.mark.parametrize("masking", MASKINGS)
def test_mask_variants(masking):
    # Added to -10000, a float32 score retains three decimals, which affects fully masked queries.
    values = {"unmasked": lambda rng, shape: (rng.random(shape) < 0.5) | (np.arange(shape[-1]) == 3)}
    assert_fuses(build_attention(MASKINGS[masking]), FUSED, ["blocked_attention"], sizes=SIZES, values=values)


@pytest.mark.parametrize("masking", [name for name in MASKINGS if re.search("causal|triangle|band", name)])
def test_causal_and_band_masks_are_not_materialized(masking):
    assert_fuses(
        build_attention(MASKINGS[masking]),
        {"Trilu": 0, "LessOrEqual": 0, "Greater": 0, "GreaterOrEqual": 0},
        near_misses=False,
    )


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(["additive", "selected", "position bias", "causal, padded", "band, padded"]),
    st.integers(1, 60),
    st.lists(st.tuples(st.integers(0, 150), st.integers(0, 150)), min_size=1, max_size=3),
)
def test_random_unmasked_key_ranges(masking, queries, key_ranges):
    unmasked = [[[[first <= key < last for key in range(150)]]] for first, last in key_ranges]
    assert_fuses(
        build_attention(MASKINGS[masking]),
        FUSED,
        values={"unmasked": unmasked},
        sizes=[{"T": queries}],
        near_misses=False,
    )


@pytest.mark.parametrize("after", ["y = MatMul(w, v)", "n = IsNaN(w) z = Where(n, zero, w) y = MatMul(z, v)"])
@pytest.mark.parametrize("fill", ["neg_inf", "lowest"])
def test_fully_masked_query(after, fill):
    unmasked = np.array([[0] * 7, [0, 1] * 3 + [0]]).reshape(2, 1, 1, 7)
    assert_fuses(
        build_attention(f"a = Where(unmasked, zero, {fill}) m = Add(p, a)", after), FUSED, values={"unmasked": unmasked}
    )


@pytest.mark.parametrize("leading", ["", "B,"])
def test_rank_2_and_3_operands(leading):
    text = f"""(float[{leading}T,10] q, float[{leading}10,S] k, float[{leading}S,19] v, float[T,S] mask) => (float[] y)
        {{ p = MatMul(q, k) m = Add(p, mask) w = Softmax(m) y = MatMul(w, v) }}"""
    assert_fuses(text, FUSED)


def test_merged_batch_and_head_axis():
    text = """(float[2,3,5,10] q, float[6,10,7] k, float[6,7,19] v, float[2,1,5,7] mask) => (float[] y)
        <int64[3] flat = {6,5,-1}, int64[4] apart = {2,3,5,-1}> { f = Reshape(q, flat) p = MatMul(f, k)
        a = Reshape(p, apart) m = Add(a, mask) b = Reshape(m, flat) w = Softmax(b) y = MatMul(w, v) }"""
    assert_fuses(text, FUSED)


def test_grouped_query_cache_is_not_expanded():
    repeat = """{x}1 = Concat<axis=2>(past_{x}, {x}) {x}2 = Unsqueeze({x}1, third) {x}3 = Expand({x}2, thrice)
        {x}b = Shape<end=1>({x}1) {x}s = Shape<start=2>({x}1) {x}t = Concat<axis=0>({x}b, six, {x}s)
        {x}4 = Reshape({x}3, {x}t)"""
    text = f"""(float[B,6,T,10] q, float[B,2,T,10] k, float[B,2,T,10] v, float[B,2,P,10] past_k, float[B,2,P,10] past_v)
        => (float[] y) <int64[1] third = {{2}}, int64[5] thrice = {{1,1,3,1,1}}, int64[1] six = {{6}}> {{
        {repeat.format(x="k")} {repeat.format(x="v")} t = Transpose<perm=[0,1,3,2]>(k4) p = MatMul(q, t)
        w = Softmax(p) y = MatMul(w, v4) }}"""
    assert_fuses(text, CACHED | {"Expand": 0})


@pytest.mark.parametrize(
    ("causal", "mask", "past"), [*itertools.product([0, 1], ["", "unmasked", "bias"], [False, True])]
)
def test_onnx_attention(causal, mask, past):
    text = f"""(float[B,T,60] q, float[B,T,20] k, float[B,T,38] v, float[B,2,4,10] pk, float[B,2,4,19] pv,
        bool[B,1,T,S] unmasked, float[T,S] bias) => (float[] y{", float[] keys, float[] values" * past})
        {{ y{", keys, values" * past} = Attention<q_num_heads=6, kv_num_heads=2, is_causal={causal}, softcap=5.0>
        (q, k, v{", " + mask if mask or past else ""}{", pk, pv" * past}) }}"""
    sizes = [{"T": tokens, "S": tokens + 4 * past} for tokens in (1, 5, 67)]
    values = {"unmasked": lambda rng, shape: (rng.random(shape) < 0.5) | (np.arange(shape[-1]) == 0)}
    assert_fuses(
        text, (CACHED if past else FUSED) | {"Attention": 0}, opset=23, sizes=sizes, values=values, near_misses=False
    )


@pytest.mark.parametrize(
    ("masking", "overrides", "reason"),
    [
        ("m = Identity(p)", {"outputs": "float[] y, float[] w"}, "is a graph output"),
        (
            "m = Identity(p)",
            {"outputs": "float[] y, float[] z", "after": "y = MatMul(w, v) z = Abs(p)"},
            "another consumer",
        ),
        ("m = Identity(p)", {"softmax": "Softmax<axis=2>"}, "axis must be the last axis; got 2"),
        ("m = Identity(p)", {"after": "a = Abs(w) y = MatMul(a, v)"}, "must be the first operand of a MatMul"),
        ("m = Identity(p)", {"dtype": "double", "outputs": "double[] y"}, "float64"),
        ("m = Mul(p, bias)", {}, "between MatMul and Softmax; got Mul"),
        ("m = Where(unmasked, p, bias)", {}, "must be a scalar constant"),
        ("a = Where(unmasked, p, old) m = Mul(a, root)", {}, "expected the scale before Where"),
        ("a = Where(unmasked, p, old) m = Where(unmasked, a, lowest)", {}, "at most one Where"),
        ("m = Tanh(p)", {}, "after the Tanh"),
        ("m = Add(p, p)", {}, "must read the scores once; got 2"),
    ],
)
def test_refusals(masking, overrides, reason):
    text = build_attention(masking, **overrides)
    testing.assert_declines(
        text, reason, "attention_fuse", plugins=["simplify", "attention"], oracle=run_onnxruntime, opset=18
    )


@pytest.mark.parametrize("mode", range(4))
def test_onnx_attention_with_score_output(mode):
    text = f"""(float[2,6,5,10] q, float[2,3,7,10] k, float[2,3,7,19] v, float[5,7] mask) => (float[] y, float[] scores)
        {{ y, , , scores = Attention<softcap=0.5, qk_matmul_output_mode={mode}>(q, k, v, mask) }}"""
    assert_fuses(text, {"Attention": 0}, opset=23, near_misses=False)


@pytest.mark.parametrize("windows", ["left_window_size=3, is_causal=1", "left_window_size=20, right_window_size=2"])
def test_onnx_attention_with_sliding_window(windows):
    text = f"""(float[B,6,T,10] q, float[B,3,T,10] k, float[B,3,T,19] v) => (float[] y)
        {{ y = Attention<{windows}>(q, k, v) }}"""
    testing.assert_fuses(text, FUSED, opset=25, sizes=[{"T": 2}, {"T": 150}], near_misses=False)


def test_mask_dependent_on_cache_prevents_fusion():
    text = """(float[B,3,T,10] q, float[B,3,T,10] k, float[B,3,T,19] v, float[B,3,P,10] pk, float[B,3,P,19] pv)
        => (float[] y) <int64[1] last = {-1}> { keys = Concat<axis=2>(pk, k) values = Concat<axis=2>(pv, v)
        sums = ReduceSum(keys, last) mask = Transpose<perm=[0,1,3,2]>(sums) t = Transpose<perm=[0,1,3,2]>(keys)
        p = MatMul(q, t) m = Add(p, mask) w = Softmax(m) y = MatMul(w, values) }"""
    testing.assert_declines(
        text, "depends on the concatenated k or v", "attention_cache", oracle=run_onnxruntime, opset=18
    )


@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(("name", "outlier"), [("k", np.nan), ("k", 1e37), ("v", np.inf), ("bias", np.nan)])
@pytest.mark.parametrize("masking", ["position bias", "causal, padded"])
def test_masked_key_with_outlier_is_not_skipped(masking, name, outlier, queries):
    def draw_with_outlier(rng, shape):
        last = np.arange(90) == 89
        return np.where(last if name == "bias" else last[:, None], outlier, rng.standard_normal(shape))

    text = build_attention(MASKINGS[masking], "n = IsNaN(w) z = Where(n, zero, w) y = MatMul(z, v)")
    text = text.replace(str(LOWEST), "-1e31")
    values = {name: draw_with_outlier, "unmasked": lambda rng, shape: np.broadcast_to(np.arange(90) < 9, shape)}
    assert_fuses(text, FUSED, values=values, sizes=[{"T": queries, "S": 90}], near_misses=False)


def test_nan_values_propagate_through_zero_weights():
    def draw_with_nan(rng, shape):
        return np.where(np.arange(shape[-1]) == 2, np.nan, rng.standard_normal(shape))

    text = build_attention(MASKINGS["none"], "n = IsNaN(w) z = Where(n, zero, w) y = MatMul(z, v)")
    assert_fuses(text, FUSED, values={"q": draw_with_nan, "v": draw_with_nan}, near_misses=False)


@pytest.mark.parametrize(("name", "row"), [("q", 2), ("mask", 0)])
def test_nan_query_is_not_treated_as_fully_masked(name, row):
    def draw_with_nan(rng, shape):
        return np.where(np.arange(shape[-2])[:, None] == row, np.nan, rng.standard_normal(shape))

    text = """(float[2,3,5,10] q, float[2,3,5,10] k, float[2,3,5,19] v, float[5,5] mask) => (float[] y)
        { y = Attention<is_causal=1>(q, k, v, mask) }"""
    testing.assert_fuses(text, FUSED, opset=23, values={name: draw_with_nan}, near_misses=False)


@pytest.mark.parametrize("score_range", [3, 10, 300, 1e12])
@pytest.mark.parametrize("masking", ["none", "position bias", "causal window"])
def test_large_score_range(masking, score_range):
    def draw_integers(rng, shape):  # so that both engines get the same scores
        return rng.integers(-2, 3, shape) * 2.0 ** round(np.log2(score_range) / 2)

    values = {"q": draw_integers, "k": draw_integers, "unmasked": lambda _, shape: np.ones(shape)}
    text = build_attention(MASKINGS[masking]).replace("{2.5}", "{2}")
    assert_fuses(text, FUSED, values=values, sizes=[{"T": 2, "S": 700}, {"T": 40, "S": 53}], near_misses=False)
