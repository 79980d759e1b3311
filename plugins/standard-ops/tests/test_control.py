import signal

import numpy as np
import pytest
from oracle import run_onnxruntime

from opweld import testing

ORT_SETTINGS = {"oracle": run_onnxruntime, "near_misses": False}
RECURRENCE = """(float[n,6] x, float[n,6] z, int64 trips, float[6,6] W, float[6] B) => (float[] y, float[] all)
    <bool go = {1}> { y, all = Loop<body = step (int64 i, bool c, float[] h)
      => (bool more, float[] next, float[] scanned)
      { more = Identity(c) m = MatMul(h, W) a = Add(m, B) t = Tanh(a) next = Add(t, z) scanned = Neg(h)
    }>(trips, go, x) }"""


def assert_native(report):
    assert [step.op for step in report.steps if not step.native] == []


@pytest.mark.parametrize("condition", [False, True])
def test_if_runs_one_branch_with_fusions_in_it(condition):
    text = """(bool c, float[n,6] x, float[6,4] W, float[4] B) => (float[] y) { y = If<
        then_branch = yes () => (float[] r) { m = MatMul(x, W) a = Add(m, B) r = Relu(a) },
        else_branch = no () => (float[] s) { s = Identity(x) }>(c) }"""
    assert_native(testing.assert_fuses(text, ["If", "FC + relu"], ["branch"], values={"c": condition}, **ORT_SETTINGS))


@pytest.mark.parametrize("trips", [1, 5])
def test_loop_has_fusions_on_its_carried_values(trips):
    steps = {"Loop": 1, "FC + tanh + add": 1, "MatMul": 0}
    assert_native(testing.assert_fuses(RECURRENCE, steps, ["loop"], values={"trips": trips}, **ORT_SETTINGS))


def test_loop_with_zero_iterations():
    case = testing.parse(RECURRENCE, values={"trips": 0})
    y, collected = testing.Runner(case.model).run(case.requests[0])
    np.testing.assert_array_equal(y, case.requests[0]["x"])
    assert (collected.size, collected.dtype) == (0, np.float32)


def test_loop_ends_by_its_condition_and_its_values_may_grow():
    text = """(float[n,3] x) => (float[] y, int64[] size, int64[] seen) <bool go = {1}, int64 limit = {40}> {
        y, seen = Loop<body = step (int64 i, bool c, float[] h) => (bool more, float[] next, int64 count) {
            e = Abs(h) next = Concat<axis=0>(e, x) s = Shape(h)
            count = ReduceProd<keepdims=0>(s) more = Less(count, limit)
        }>("", go, x) size = Shape(y) }"""
    assert_native(testing.assert_fuses(text, {"Loop": 1}, **ORT_SETTINGS))


def test_carried_values_that_swap_or_change_rank():
    text = """(float[2,3] a, float[5] b) => (int64[] p, int64[] q) <bool go = {1}, int64 trips = {3}> {
        u, v = Loop<body = step (int64 i, bool c, float[] g, float[] h) => (bool more, float[] k, float[] l) {
            more = Identity(c) k = Neg(h) l = Neg(g)
        }>(trips, go, a, b) p = Shape(u) q = Shape(v) }"""
    assert_native(testing.assert_fuses(text, {"Loop": 1}, **ORT_SETTINGS))


@pytest.mark.parametrize(
    "attrs", ["", ", scan_input_directions=[1], scan_output_axes=[-1], scan_output_directions=[1]"]
)
def test_scan(attrs):
    text = f"""(float[n,4] h, float[n,t,4] x, float[4] z) => (float[] y, float[] all) {{ y, all = Scan<
        body = step (float[] s, float[] item) => (float[] next, float[] scanned)
            {{ next = Add(s, item) scanned = Mul(next, z) }},
        num_scan_inputs=1, scan_input_axes=[1]{attrs}>(h, x) }}"""
    assert_native(testing.assert_fuses(text, {"Scan": 1}, ["scan"], **ORT_SETTINGS))


def test_sequences_pass_through_a_native_loop():
    text = """(float[n] x) => (float[] y) <bool go = {1}, int64 trips = {3}> { none = SequenceEmpty()
        all = Loop<body = step (int64 i, bool c, seq(float[]) s) => (bool more, seq(float[]) next) {
            more = Identity(c) f = Cast<to=1>(i) m = Mul(x, f) next = SequenceInsert(s, m)
        }>(trips, go, none) y = ConcatFromSequence<axis=0>(all) }"""
    testing.assert_fuses(text, {"Loop": 1}, ["loop"], **ORT_SETTINGS)


def make_infinite_loop_runner():
    text = """(float[1] x) => (float[] y) <bool go = {1}> { y = Loop<body = step (int64 i, bool c, float[] h)
        => (bool more, float[] next) { more = Identity(c) next = Neg(h) }>("", go, x) }"""
    return testing.Runner(testing.parse(text).model)


def test_loop_is_interrupted_by_signals():
    runner, previous_handler = make_infinite_loop_runner(), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            runner.run({"x": np.float32([1])})
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous_handler)
