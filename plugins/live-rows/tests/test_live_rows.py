"""Two encoder layers under many heads and masks. A probe operator counts the rows that are computed."""

import functools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import run_onnxruntime

import opweld
from opweld import SessionOptions
from opweld.testing import Runner, assert_equivalent, assert_fuses, parse
from opweld.testing.comparison import compare_outputs

LOWEST = float(np.finfo(np.float32).min)
PLUGINS = ["simplify", "attention", "normalization", "fc-enable", "squeeze-reshape", "packed-gemm", "live-rows"]

LAYER = """
    q{n}a = MatMul(x{n}, Q) q{n}b = Reshape(q{n}a, split) q{n} = Transpose<perm=[0,2,1,3]>(q{n}b)
    k{n}a = MatMul(x{n}, K) k{n}b = Reshape(k{n}a, split) k{n} = Transpose<perm=[0,2,3,1]>(k{n}b)
    v{n}a = MatMul(x{n}, V) v{n}b = Reshape(v{n}a, split) v{n} = Transpose<perm=[0,2,1,3]>(v{n}b)
    s{n} = MatMul(q{n}, k{n}) m{n} = Add(s{n}, penalty) p{n} = Softmax(m{n}) c{n} = MatMul(p{n}, v{n})
    t{n} = Transpose<perm=[0,2,1,3]>(c{n}) u{n} = Reshape(t{n}, merge) o{n} = MatMul(u{n}, O) e{n} = Softsign(o{n})
    r{n} = Add(e{n}, x{n}) x{next} = LayerNormalization(r{n}, Gain)"""

HEADS = {
    "first token": "y = Gather<axis=1>(x2, index0)",
    "last token": "y = Slice(x2, minus, slice_end, first)",
    "indexed tokens": "y = GatherND<batch_dims=1>(x2, indices)",
    "indexed elements": "i = Unsqueeze(indices, second) j = Expand(i, width) y = GatherElements<axis=1>(x2, j)",
    "masked sum": "f = Cast<to=1>(mask) g = Unsqueeze(f, second) h = Mul(x2, g) y = ReduceSum(h, first)",
    "masked maximum": """f = Cast<to=9>(mask) g = Unsqueeze(f, second) h = Where(g, x2, floor)
        y = ReduceMax<axes=[1]>(h)""",
    "every token": "y = Identity(x2)",
    "unmasked mean": "y = ReduceMean<axes=[1]>(x2)",
    "convolution": "f = Transpose<perm=[0,2,1]>(x2) g = Conv<pads=[1,1]>(f, Taps) y = Gather<axis=2>(g, index0)",
    "isnan": "f = Gather<axis=1>(x2, index0) g = IsNaN(f) y = Where(g, floor, f)",
    "per-tensor scale": "f, g, h = DynamicQuantizeLinear(x2) i = Gather<axis=1>(x2, index0) y = Mul(i, g)",
}

POSITIONAL_MASK = """sizes = Shape(mask) count = Gather(sizes, step) key = Range(index0, count, step)
    query = Unsqueeze(key, first) real = Cast<to=9>(wide) {} seen = And(real, near) penalty = Where(seen, zero, fill)"""
MASK_KINDS = {
    "all": "seen = Cast<to=1>(wide) hidden = Sub(one, seen) penalty = Mul(hidden, fill)",
    "causal": POSITIONAL_MASK.format("near = LessOrEqual(key, query)"),
    "window": POSITIONAL_MASK.format("gap = Sub(query, key) distance = Abs(gap) near = LessOrEqual(distance, step)"),
}


@functools.cache
def build_encoder(head, fill=LOWEST, weight_std=0.3, mask_kind="all", activation="Softsign"):
    text = f"""(float[B,T,12] x, int64[B,T] mask, int64[B,1] indices, float[12,12] Q, float[12,12] K, float[12,12] V,
        float[12,12] O, float[12] Gain, float[5,12,3] Taps) => (float[] y)
        <int64[4] split = {{0,0,3,4}}, int64[3] merge = {{0,0,12}}, int64[2] middle = {{1,2}}, int64 index0 = {{0}},
         int64[1] first = {{1}}, int64[1] second = {{2}}, int64[1] minus = {{-1}}, int64[1] slice_end = {{999}},
         int64[3] width = {{1,1,12}}, float one = {{1}}, float fill = {{{fill}}}, float floor = {{-9}},
         float zero = {{0}}, int64 step = {{1}}> {{
        wide = Unsqueeze(mask, middle) {MASK_KINDS[mask_kind]}
        x0 = LayerNormalization(x, Gain) {LAYER.format(n=0, next=1)} {LAYER.format(n=1, next=2)} {HEADS[head]} }}"""
    text = text.replace("Softsign", activation)
    return parse(text, values=dict.fromkeys("QKVO", lambda rng, shape: rng.normal(0, weight_std, shape))).model


def make_feeds(mask, seed=0):
    rng, mask = np.random.default_rng(seed), np.array(mask, np.int64)
    indices = rng.integers(0, mask.shape[1], (len(mask), 1))
    return {"x": rng.standard_normal((*mask.shape, 12), np.float32), "mask": mask, "indices": indices}


def assert_matches_ort(runner, graph, feeds, tolerance=None):
    error = compare_outputs(runner.run(feeds)[0], run_onnxruntime(graph, feeds)[0])
    assert not error.exceeds(tolerance), error


def count_rows(graph, mask, options=None, declares_rows=True):
    """The row count of each layer's Softsign, which is replaced by a third-party operator."""
    counts = []

    def run_probe(x):
        counts.append(math.prod(x.shape[:-1]))
        return x / (1 + abs(x))

    probe_plugin = [
        opweld.Operator(
            "Probe",
            lambda op, node: op.Softsign(node.input(0)),
            rows=(lambda node: opweld.Rows(node.output.rank - 1)) if declares_rows else None,
        ),
        opweld.Pass("probe", [opweld.Rule(lambda op, x: op.Softsign(x), lambda op, x: op.Probe(x))]),
        opweld.Kernel("probe_kernel", ("Probe",), lambda node: run_probe),
    ]
    runner = Runner(graph, [*PLUGINS, *probe_plugin], options)
    if options:
        runner.run(make_feeds(mask))
    else:
        assert_matches_ort(runner, graph, make_feeds(mask))
    return counts


PADDED = [[1, 1, 1, 1, 1, 1, 1], [1, 1, 0, 0, 0, 0, 0], [1, 1, 1, 1, 0, 0, 0]]


@pytest.mark.parametrize("fill", [LOWEST, -10000.0])
@pytest.mark.parametrize(
    ("head", "expected_rows"),
    [
        ("first token", [13, 3]),
        ("last token", [15, 3]),
        ("every token", [21, 21]),
        ("unmasked mean", [21, 21]),
        ("convolution", [21, 21]),
        ("per-tensor scale", [21, 21]),
        ("masked sum", [13, 13]),
        ("masked maximum", [13, 13]),
    ],
)
def test_live_row_counts(head, expected_rows, fill):
    assert count_rows(build_encoder(head, fill), PADDED) == expected_rows


@pytest.mark.parametrize("fill", [LOWEST, -10000.0])
@pytest.mark.parametrize(
    ("mask_kind", "head", "mask", "expected_rows"),
    [
        ("causal", "last token", [row[::-1] for row in PADDED], [13, 3]),
        ("causal", "masked sum", [row[::-1] for row in PADDED], [13, 13]),
        ("window", "masked sum", PADDED, [13, 13]),
    ],
)
def test_fully_masked_padding_is_dropped(mask_kind, head, mask, expected_rows, fill):
    assert count_rows(build_encoder(head, fill, mask_kind=mask_kind), mask) == expected_rows


def test_sliding_window_limits_live_rows():
    assert count_rows(build_encoder("first token", mask_kind="window"), PADDED) == [6, 3]


def test_constant_mask_drops_no_keys():
    text = """(float[B,T,12] x, float[12,12] K, float[7,7] Bias) => (float[] y) { k = MatMul(x, K)
        t = Transpose<perm=[0,2,1]>(k) s = MatMul(x, t) m = Add(s, Bias) p = Softmax(m) y = MatMul(p, k) }"""
    assert_fuses(
        text, {"FusedAttention": 1, "VisibleKeys": 0}, oracle=run_onnxruntime, sizes=[{"T": 7}], near_misses=False
    )


def test_live_fully_masked_query_retains_sequence():
    assert count_rows(build_encoder("first token", mask_kind="causal"), [[0, 0, 1, 1], [1, 1, 0, 0]]) == [6, 2]


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("head", ["first token", "masked sum"])
def test_nan_in_masked_token_propagates(head, value):
    feeds = make_feeds(PADDED)
    feeds["x"][1, -1, 5] = value
    (y,) = compile_encoder(head, LOWEST, "all").run(feeds)
    assert np.isnan(y[1]).all()
    np.testing.assert_allclose(y, run_onnxruntime(build_encoder(head), feeds)[0], atol=1e-4)


def test_nan_absorbing_consumer_prevents_dropping():
    graph = build_encoder("isnan", activation="Sqrt")
    runner = Runner(graph)
    assert "may produce NaN in a masked row, which IsNaN would map to a number" in str(runner.report)
    assert_matches_ort(runner, graph, make_feeds(PADDED))


@pytest.mark.parametrize("head", ["indexed tokens", "indexed elements"])
def test_rows_gathered_by_input_indices(head):
    assert count_rows(build_encoder(head), PADDED)[1] == 3


def test_operator_without_rows_declaration_gets_all_rows():
    assert count_rows(build_encoder("first token"), PADDED, declares_rows=False) == [21, 21]


@pytest.mark.parametrize(("fill", "weight_std"), [(-3.0, 0.3), (-200.0, 3.0)])
def test_mask_below_margin_drops_no_keys(fill, weight_std):
    assert count_rows(build_encoder("first token", fill, weight_std), PADDED) == [21, 3]


@functools.cache
def compile_encoder(head, fill, mask_kind):
    return Runner(build_encoder(head, fill, mask_kind=mask_kind))


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from([*HEADS]),
    st.sampled_from([LOWEST, -1e9, -10000.0, -2.0]),
    st.sampled_from([*MASK_KINDS]),
    st.data(),
)
def test_random_masks_match_ort(head, fill, mask_kind, data):
    length = data.draw(st.integers(1, 9))
    mask_values = st.sampled_from(data.draw(st.sampled_from([[0, 1], [0, 1, 1, 1], [0, 0, 0, 1], [0, 1, 2, -1]])))
    mask = data.draw(st.lists(st.lists(mask_values, min_size=length, max_size=length), min_size=1, max_size=4))
    # If all attended keys are offset by 10000, float32 retains only three decimals of their scores.
    loses_precision = fill == -10000 and (mask_kind != "all" or any(max(row) != 1 for row in mask))
    assert_matches_ort(
        compile_encoder(head, fill, mask_kind),
        build_encoder(head, fill, mask_kind=mask_kind),
        make_feeds(mask),
        1e-2 if loses_precision else None,
    )


@pytest.mark.parametrize("mask", [PADDED, [[0, 0, 1, 1], [1, 0, 1, 0]], [[0, 0, 0], [1, 1, 0]]])
def test_skip_padding_zeroes_masked_rows(mask):
    graph, options, feeds = build_encoder("every token"), SessionOptions(skip_padding=True), make_feeds(mask)
    (y,) = Runner(graph, options=options).run(feeds)
    np.testing.assert_allclose(y, run_onnxruntime(graph, feeds)[0] * feeds["mask"][..., None], atol=1e-4)
    assert not y[feeds["mask"] == 0].any()
    assert count_rows(graph, mask, options)[1] == np.sum(mask)


@pytest.mark.parametrize(
    ("head", "reason"),
    [
        ("every token", "skip_padding would omit the masked rows"),
        ("unmasked mean", "ReduceMean reads every row"),
        ("convolution", "Conv reads every row"),
        ("per-tensor scale", "DynamicQuantizeLinear reads every row"),
    ],
)
def test_report_gives_refusal_reason(head, reason):
    assert reason in str(Runner(build_encoder(head), PLUGINS).report)


@pytest.mark.parametrize("start", [0, 1])
def test_single_row_with_possibly_empty_slice(start):
    text = f"""(float[1,1,8] x, float[8,5] W) => (float[] y) <int64[1] start = {{{start}}}, int64[1] one = {{1}}>
        {{ m = MatMul(x, W) y = Slice(m, start, one, one) }}"""
    assert_equivalent(text, oracle=run_onnxruntime)


def test_profile_counts_flops_of_live_rows():
    feeds = make_feeds([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]])
    steps = opweld.profile(build_encoder("masked sum"), feeds, seconds=0).steps
    assert [step.flops for step in steps if step.op == "FusedAttention"] == [2 * 2 * 12 * (5 * 5 + 2 * 2)] * 2
