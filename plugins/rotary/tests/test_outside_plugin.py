"""An outside rotary plugin that predates this one keeps its pattern. It uses only the API of the first tutorial."""

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
from opweld import testing

pytestmark = pytest.mark.no_rerun

SOURCE = """
import numpy as np

import opweld


def match_rope(op, x, cos, sin, start, middle, end, axes):
    first, second = op.Slice(x, start, middle, axes), op.Slice(x, middle, end, axes)
    return x * cos + op.Concat(op.Neg(second), first, axis=-1) * sin


@opweld.rule(match_rope)
def fuse_rope(op, x, cos, sin, start, middle, end, axes):
    width = x.known_shape()[-1]
    bounds = [start.ints, middle.ints, end.ints, axes.ints]
    opweld.require(bounds == [[0], [width // 2], [width], [-1]], f"expected the halves of the last axis; got {bounds}")
    return op.OPERATOR(x, cos, sin)


def decompose_rope(op, node):
    x, cos, sin = node.inputs
    width = x.known_shape()[-1]
    first, second = op.Slice(x, [0], [width // 2], [-1]), op.Slice(x, [width // 2], [width], [-1])
    return op.Add(op.Mul(x, cos), op.Mul(op.Concat(op.Neg(second), first, axis=-1), sin))


def compute_rope(x, cos, sin):
    first, second = np.split(x, 2, axis=-1)
    return x * cos + np.concatenate([-second, first], axis=-1) * sin


@opweld.kernel("OPERATOR", dtypes=["float32"])
def outside_rope(node):
    return compute_rope


@opweld.hookimpl
def opweld_operators():
    return [opweld.Operator("OPERATOR", decompose_rope)]


@opweld.hookimpl
def opweld_passes():
    return [opweld.Pass("PASS", [fuse_rope])]


@opweld.hookimpl
def opweld_kernels():
    return [outside_rope]
"""
GRAPH = """(float[2,3,7,38] x, float[7,38] cos, float[7,38] sin) => (float[2,3,7,38] y)
    <int64[1] zero = {0}, int64[1] half = {19}, int64[1] full = {38}, int64[1] last = {-1}>
    { a = Slice(x, zero, half, last) b = Slice(x, half, full, last) n = Neg(b) t = Concat<axis=-1>(n, a)
      p = Mul(x, cos) q = Mul(t, sin) y = Add(p, q) }"""


# The first pass name sorts after the bundled `rotary_fuse`. The other cases reuse a bundled name.
@pytest.mark.parametrize(
    ("operator", "pass_name"), [("Rotary", "rotary_fusion"), ("Rotate", "rope_fusion"), ("Rope", "rotary_fuse")]
)
def test_outside_rule_precedes_the_bundled_one(install_plugin, operator, pass_name):
    model = testing.parse(GRAPH).model

    def create_session():
        return opweld.InferenceSession(model.SerializeToString())

    assert [step.kernel for step in create_session().explain().steps] == ["rotate"]
    install_plugin("vendor-rotary", SOURCE.replace("OPERATOR", operator).replace("PASS", pass_name))
    session = create_session()
    assert [step.kernel for step in session.explain().steps] == ["outside_rope"]
    generator = np.random.default_rng(0)
    feeds = {item.name: generator.standard_normal(item.shape, np.float32) for item in session.get_inputs()}
    np.testing.assert_allclose(session.run(None, feeds)[0], run_onnxruntime(model, feeds)[0], atol=1e-6)
