"""A computed size of 0 in a Reshape's target means "copy this size", as a constant 0 does."""

import itertools

import numpy as np
import onnx
import pytest
from oracle import run_onnxruntime

import opweld

SWAPPED = "s = Shape(x) t = Gather(s, order) r = Reshape(x, t)"


def build_model(inputs, body, **constants):
    proto = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 20]> g ({inputs}) => (y, r) {{ {body} y = Shape(r) }}'
    )
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in constants.items())
    return proto


def assert_matches_oracle(session, model, **feeds):
    for actual, expected in zip(session.run(None, feeds), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("declared", ["a,b,c", "?,?,?", "a,b,4"])
@pytest.mark.parametrize("saved", [False, True])
def test_an_empty_input(declared, saved, tmp_path):
    model = build_model(f"float[{declared}] x", SWAPPED, order=[0, 2, 1])
    if saved:
        opweld.optimize(model, tmp_path / "saved.onnx")
    session = opweld.InferenceSession(tmp_path / "saved.onnx" if saved else model)
    for shape in (2, 3, 4), (0, 3, 4), (0, 0, 4):
        assert_matches_oracle(session, model, x=np.ones(shape, np.float32))


@pytest.mark.parametrize("producer", ["Slice(w, four, end, both)", "Compress<axis=0>(c, keep)"])
def test_a_tensor_that_is_empty_though_no_input_is(producer):
    body = f"c = Compress<axis=1>(w, keep) x = {producer} {SWAPPED}"
    model = build_model("float[a,b,4] w, bool[n] keep", body, order=[0, 2, 1], four=[4, 4], end=[99, 99], both=[0, 1])
    session = opweld.InferenceSession(model)
    for size, keep in itertools.product([3, 6], [False, True]):
        assert_matches_oracle(session, model, w=np.ones((size, size, 4), np.float32), keep=np.full(2, keep))


def test_a_size_from_another_input():
    model = build_model(
        "float[a,6] x, float[n] other", "s = Shape(other) t = Concat<axis=0>(s, rest) r = Reshape(x, t)", rest=[-1]
    )
    session = opweld.InferenceSession(model)
    for count in 3, 0:
        assert_matches_oracle(session, model, x=np.ones((2, 6), np.float32), other=np.ones(count, np.float32))


def test_empty_cache_causes_no_recompilation():
    body = "x = Concat<axis=1>(past, new) " + SWAPPED
    model = build_model("float[b,p,4] past, float[b,n,4] new", body, order=[0, 2, 1])
    session = opweld.InferenceSession(model)
    assert_matches_oracle(session, model, past=np.ones((2, 0, 4), np.float32), new=np.ones((2, 3, 4), np.float32))
    assert not session._programs
