"""opweld in one process with libraries that bring their own oneDNN and OpenMP."""

import importlib.util
import itertools

import pytest
from resource_limits import run_python

pytestmark = pytest.mark.neighbours

LIBRARIES = ["opweld", "onnxruntime", "torch", *["paddle"] * bool(importlib.util.find_spec("paddle"))]

# Each library is imported and run in turn, and then all are run again.
SCRIPT = """
import sys, numpy as np, onnx.parser
rng = np.random.default_rng(0)
x, w = rng.standard_normal((2, 16, 40, 50), np.float32), rng.standard_normal((24, 16, 1, 1), np.float32)
model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 17]> g (float[2,16,40,50] x) => (float[] y)'
                                '{ y = Conv(x, w) }')
model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))

def with_opweld():
    import opweld
    options = (opweld.SessionOptions(pass_set=name) for name in ("default", "none"))
    return [opweld.InferenceSession(model, each).run(None, {"x": x})[0] for each in options]

def with_onnxruntime():
    import onnxruntime
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})

def with_torch():
    import torch
    torch.set_num_threads(1)
    if "opweld" in sys.modules:
        with_opweld()
    assert torch.get_num_threads() == 1
    torch.set_num_threads(2)
    return [torch.conv2d(torch.tensor(x), torch.tensor(w)).numpy()]

def with_paddle():
    import paddle
    paddle.set_flags({"FLAGS_use_mkldnn": True})
    return [paddle.nn.functional.conv2d(paddle.to_tensor(x), paddle.to_tensor(w)).numpy()]

for name in sys.argv[1:] * 2:
    for y in globals()[f"with_{name}"]():
        np.testing.assert_allclose(y, np.einsum("nchw,oc->nohw", x, w[:, :, 0, 0]), atol=1e-4, err_msg=name)
print("all agree")
"""


@pytest.mark.parametrize("order", [*itertools.permutations(LIBRARIES)], ids="-".join)
def test_any_import_order(order):
    assert "all agree" in run_python("-c", SCRIPT, *order)
