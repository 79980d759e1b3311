"""Checks in oneDNN's verbose log which primitives each kernel executes."""

import json

import pytest
from resource_limits import run_python

pytestmark = pytest.mark.onednn

PROGRAM = """
import json, sys
import numpy as np
from onnx.reference import ReferenceEvaluator
from opweld import SessionOptions
from opweld.testing import Runner, parse

for text, shapes, disabled in json.loads(sys.argv[1]):
    model = parse(text).model
    runner = Runner(model, options=SessionOptions(pass_set="onednn", disabled_passes=disabled))
    feeds = {name: np.random.default_rng(0).random(shape, np.float32) for name, shape in shapes.items()}
    print("<<<", flush=True)
    (y,) = runner.run(feeds)
    print(">>>", flush=True)
    np.testing.assert_allclose(y, ReferenceEvaluator(model).run(None, feeds)[0], 1e-5, 1e-5)
"""
FC = "(float[3,5] x, float[5,7] W, float[7] B) => (float[] y) { m = MatMul(x, W) y = Add(m, B) }", {"x": [3, 5]}
MATMUL = "(float[2,3,5] a, float[2,5,7] b) => (float[] y) { y = MatMul(a, b) }", {"a": [2, 3, 5], "b": [2, 5, 7]}


def make_shuffle_case(run_length):
    text = f"""(float[64,3,50,{run_length}] x) => (float[] y) <int64[1] flat = {{-1}}>
        {{ t = Transpose<perm=[0,2,1,3]>(x) y = Reshape(t, flat) }}"""
    return text, {"x": [64, 3, 50, run_length]}


CASES = [
    ((*FC, []), {"inner_product"}),
    ((*FC, ["fc_enable"]), set()),
    ((*MATMUL, []), {"gemm_api"}),
    ((*MATMUL, ["simple_matmul"]), {"matmul"}),
    ((*make_shuffle_case(2), []), {"reorder"}),
    ((*make_shuffle_case(40), []), set()),
]


def test_kernels_execute_documented_primitives(monkeypatch):
    monkeypatch.setenv("ONEDNN_VERBOSE", "1")
    log = run_python("-c", PROGRAM, json.dumps([case for case, _ in CASES]))
    runs = [part.split(">>>")[0].splitlines() for part in log.split("<<<")[1:]]
    executed = [{line.split(",exec,cpu,")[1].split(",")[0] for line in lines if ",exec,cpu," in line} for lines in runs]
    assert executed == [kinds for _, kinds in CASES]
