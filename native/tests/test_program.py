"""Stopping a run, and outputs that are written over inputs."""

import threading

import numpy as np
import pytest

import opweld
from opweld.formats.source import Source
from opweld.session.compiler import Compiler
from opweld.session.loading import load_graph
from opweld.testing import Runner, parse

LOOP = """(float[1] x, int64 n) => (float[] y, int64[] trips) <bool go = {1}> {
    y, trips = Loop<body = step (int64 i, bool c, float[1] h) => (bool more, float[1] next, int64 trip)
        { more = Identity(c) next = Neg(h) trip = Identity(i) }>(n, go, x) }"""


def compile_program(text):
    compiler = Compiler(opweld.SessionOptions(pass_set="none"))
    return compiler.compile(load_graph(Source(parse(text).model), compiler))


def test_loop_collects_each_iteration():
    y, trips = compile_program(LOOP).run([np.float32([1]), np.array(1001)])
    assert (y.tolist(), trips.tolist()) == ([-1], [*range(1001)])


def test_another_thread_stops_a_loop():
    stop, program = bytearray(1), compile_program(LOOP)
    threading.Timer(0.02, stop.__setitem__, (0, 1)).start()
    with pytest.raises(opweld.RunError, match="terminate"):
        program.run([np.float32([1]), np.array(2**62)], stop)


@pytest.mark.parametrize(
    ("nodes", "shares", "writable", "in_place"),
    [
        ("y = Neg(x) z = Abs(w)", False, True, True),
        ("z = Abs(x) t = Add(z, z) y = Sub(x, t)", False, True, True),
        ("y = Neg(x) z = Abs(x)", False, True, False),
        ("z = Transpose(x) y = Neg(x)", False, True, False),
        ("y = Neg(x) z = Abs(w)", True, True, False),
        ("y = Neg(x) z = Abs(w)", False, False, False),
    ],
)
def test_an_output_is_written_over_its_input_only_where_nothing_else_needs_that(nodes, shares, writable, in_place):
    program = compile_program(f"(float[3,5] x, float[3,5] w) => (float[] y, float[] z) {{ {nodes} }}")
    original = np.arange(15, dtype=np.float32).reshape(3, 5)
    x = original.copy()
    x.flags.writeable = writable
    y, z = program.run([x, x[::-1][::-1] if shares else original], in_place={0: 0})
    assert (y is x) == in_place
    np.testing.assert_array_equal(y, -original)
    np.testing.assert_array_equal(z, original.T if "Transpose" in nodes else original)
    np.testing.assert_array_equal(x, y if in_place else original)


def test_object_outputs_are_owned_by_the_caller():
    retained = [{"a": 1.0}]
    kernels = [
        opweld.Kernel("keeps", ("SequenceConstruct",), lambda _: lambda x: [retained[0], {"b": 2.0}], priority=99)
    ]
    runner = Runner(parse("(float[1] x) => (seq(float[1]) y) { y = SequenceConstruct(x) }").model, kernels)
    (y,) = runner.run({"x": np.float32([1])})
    assert y == [{"a": 1.0}, {"b": 2.0}]
    y[0]["a"] = 7
    assert retained == [{"a": 1.0}]
