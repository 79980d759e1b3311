"""Expressions that converters emit once per column."""

import functools

import numpy as np
import pytest
from oracle import run_onnxruntime

from opweld import testing

SIGNATURE = """(float[n,7] x, float[n,7] z, float[n,1] v, int64[1] fed) => (y)
    <int64[1] i = {5}, int64[1] j = {-1}, int64[1] k = {2}, int64[2] two = {0, 3}>"""
COLUMNS = "a = Gather<axis=1>(x, i) b = Gather<axis=-1>(x, j) c = Gather<axis=1>(x, k) d = Gather<axis=1>(z, k)"
assert_equivalent = functools.partial(
    testing.assert_equivalent, oracle=run_onnxruntime, tolerance=1e-6, sizes=[{"n": 1}, {"n": 13}, {"n": 0}]
)


def get_pass_result(nodes):
    report = assert_equivalent(f"{SIGNATURE} {{ {COLUMNS} {nodes} }}", values={"fed": np.array([3])})
    applied = next(item.applied for item in report.passes if item.name == "ml_columns")
    return bool(applied), sorted(step.op for step in report.steps)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = Concat<axis=1>(a, b, c, a)", ["Gather"]),
        ("p = Sub(a, d) q = Sub(c, d) y = Concat<axis=-1>(p, q)", ["Gather", "Gather", "Sub"]),
        ("p = Div(a, b) q = Div(c, a) y = Concat<axis=1>(v, p, q, z)", ["Concat", "Div", "Gather", "Gather"]),
    ],
)
def test_columns_are_vectorized(nodes, expected):
    assert get_pass_result(nodes) == (True, expected)


def test_polynomial_features():
    products = "ab = Mul(a, b) bc = Mul(b, c) abc = Mul(ab, c) bcc = Mul(bc, c)"
    applied, ops = get_pass_result(f"{products} y = Concat<axis=1>(a, b, c, ab, bc, abc, bcc)")
    assert applied
    assert ops.count("Gather") <= 6


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Concat<axis=0>(a, b)",
        "y = Concat<axis=1>(a, d)",
        "p = Sub(a, d) q = Sub(d, a) y = Concat<axis=1>(p, q)",
        "p = Mul(a, v) q = Mul(b, v) y = Concat<axis=1>(p, q)",
        "p = Gather<axis=1>(x, fed) y = Concat<axis=1>(a, p)",
        "p = Gather<axis=1>(x, two) y = Concat<axis=1>(a, p)",
    ],
)
def test_dissimilar_columns_are_not_vectorized(nodes):
    assert not get_pass_result(nodes)[0]
