"""`opweld.profile` on nodes with omitted values, and on steps that contain others."""

import numpy as np
import onnx
import pytest

import opweld
from opweld_native.executor import Program
from opweld_tools import profiling

SHAPES = {"x": (5, 2, 3), "w": (1, 12, 3), "r": (1, 12, 4), "h": (1, 2, 4), "scale": (3,), "q": (1, 2, 5, 4)}
GRU_FLOPS = 2 * 5 * 2 * 12 * (3 + 4)


@pytest.mark.parametrize("pass_set", ["default", "none"])
@pytest.mark.parametrize(
    ("node", "flops"),
    [
        ("y = GRU<hidden_size=4>(x, w, r)", GRU_FLOPS),
        ("y, unused = GRU<hidden_size=4>(x, w, r)", GRU_FLOPS),
        ('"", y = GRU<hidden_size=4>(x, w, r, "", "", h)', GRU_FLOPS),
        ('"", "", y = LSTM<hidden_size=3>(x, w, w)', 2 * 5 * 2 * 12 * 6),
        ('y, "", unused = LayerNormalization(x, scale)', 0),
        ('"", "", "", y = Unique(x)', 0),
        ('y, "" = Dropout(x, "", "")', 0),
        ('y, "", "", unused = Attention(q, q, q, "")', 2 * 2 * 40 * 5),
    ],
)
def test_profile_handles_omitted_values(node, flops, pass_set):
    inputs = ", ".join(f"float{list(shape)} {name}" for name, shape in SHAPES.items())
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 23]> g ({inputs}) => (y) {{ {node} }}')
    feeds = {name: np.ones(shape, np.float32) for name, shape in SHAPES.items()}
    profile = opweld.profile(model, feeds, opweld.SessionOptions(pass_set=pass_set), seconds=0)
    assert sum(step.flops for step in profile.steps) == flops


def profile_text(text, feeds, weights, options=None):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {text}')
    rng = np.random.default_rng(0)
    for name, shape in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(rng.random(shape, np.float32), name))
    profile = opweld.profile(model, feeds, options, runs=2)
    assert sum(step.seconds for step in profile.by_kernel()) == pytest.approx(profile.seconds)
    return profile


def list_matmuls(profile):
    return [(step.shapes.rpartition("> ")[2], step.flops) for step in profile.leaves if step.flops != 0]


def test_profile_sums_iterations_of_nested_bodies():
    text = """(int64 count, float[n,2,3] x) => (y) {
        y = Loop<body = outer (int64 index, bool go) => (bool again, rows) {
            again = Identity(go)
            rows = Scan<num_scan_inputs = 1, body = inner (float[2,3] row) => (z) { z = MatMul(row, w) }>(x)
        }>(count, "") }"""
    profile = profile_text(text, {"count": np.array(7), "x": np.ones((4, 2, 3), np.float32)}, {"w": (3, 5)})
    flops = 7 * 4 * 2 * (2 * 3 * 5)
    assert list_matmuls(profile) == [("[2,5]", flops)]
    loop = profile.to_dict()["steps"][-1]
    assert (loop["op"], loop["flops"], "Scan" in [step["op"] for step in loop["children"]]) == ("Loop", flops, True)


def test_flops_of_a_body_with_changing_shapes_are_unknown():
    text = """(int64 count, float[n,3] x) => (y) {
        y = Loop<body = body (int64 index, bool go, float[?,3] state) => (bool again, float[?,3] next) {
            again = Identity(go)  z = MatMul(state, w)  next = Concat<axis=0>(state, z)
        }>(count, "", x) }"""
    profile = profile_text(text, {"count": np.array(4), "x": np.ones((2, 3), np.float32)}, {"w": (3, 3)})
    assert list_matmuls(profile) == [("[2,3]", None)]


def test_long_first_run_is_the_only_run(monkeypatch):
    monkeypatch.setattr(profiling, "MIN_UNWARMED_SECONDS", 0)
    calls, run_profiled = [], Program.run_profiled
    monkeypatch.setattr(Program, "run_profiled", lambda *arguments: calls.append(1) or run_profiled(*arguments))
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["": 18]> g (float[n] x) => (y) { y = Exp(x) }')
    assert (opweld.profile(model, {"x": np.ones(3, np.float32)}, seconds=0).runs, len(calls)) == (1, 1)


@pytest.mark.parametrize(("condition", "column_count"), [(True, 5), (False, 7)])
def test_profile_shows_the_branch_that_ran(condition, column_count):
    text = """(bool condition, float[n,3] x) => (y) { y = If<
        then_branch = first () => (a) { a = MatMul(x, v) }, else_branch = second () => (b) { b = MatMul(x, w) }
    >(condition) }"""
    feeds = {"condition": np.array(condition), "x": np.ones((2, 3), np.float32)}
    profile = profile_text(text, feeds, {"v": (3, 5), "w": (3, 7)})
    assert list_matmuls(profile) == [(f"[2,{column_count}]", 2 * 2 * 3 * column_count)]


@pytest.mark.parametrize(("batch", "thread_count"), [(1, 1), (1, 2), (4, 2)])
def test_profile_shows_the_layers_of_a_chain(batch, thread_count):
    text = """(float[n,8,40,50] x) => (y) {
        [expand] a = Conv(x, v)  b = Relu(a)  [depthwise] c = Conv<group=24>(b, d)  [project] y = Conv(c, w) }"""
    weights = {"v": (24, 8, 1, 1), "d": (24, 1, 3, 3), "w": (16, 24, 1, 1)}
    feeds = {"x": np.ones((batch, 8, 40, 50), np.float32)}
    (chain,) = profile_text(text, feeds, weights, opweld.SessionOptions(thread_count)).steps
    assert [(step.node, step.flops // (2 * batch), step.seconds > 0) for step in chain.children] == [
        ("expand", 40 * 50 * 24 * 8, True),
        ("depthwise", 38 * 48 * 24 * 9, True),
        ("project", 38 * 48 * 16 * 24, True),
    ]
