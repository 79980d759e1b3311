"""Nested Concats that become one, and those that stay."""

import pytest
from oracle import run_onnxruntime

from opweld.testing import assert_equivalent


@pytest.mark.parametrize(
    ("nodes", "concat_count"),
    [
        ("p = Concat<axis=1>(a, b) q = Concat<axis=-2>(c, p) r = Concat<axis=1>(b, c) y = Concat<axis=1>(q, a, r)", 1),
        ("p = Concat<axis=2>(a, a) q = Concat<axis=2>(b, b) y = Concat<axis=1>(p, q)", 3),
        ("p = Concat<axis=1>(a, b) y = Concat<axis=1>(p, c, p)", 2),
        ("p = Concat<axis=1>(a, b) q = Neg(p) y = Concat<axis=1>(p, q)", 2),
    ],
)
def test_nested_concats(nodes, concat_count):
    text = f"(float[n,2,5] a, float[n,3,5] b, float[n,4,5] c) => (y) {{ {nodes} }}"
    report = assert_equivalent(text, oracle=run_onnxruntime, tolerance=0)
    assert [step.op for step in report.steps].count("Concat") == concat_count
