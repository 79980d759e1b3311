"""A depthwise convolution of a planar input with wide rows, which keeps its layout."""

import pytest
from oracle import run_onnxruntime

from opweld.testing import assert_fuses


@pytest.mark.parametrize(("window", "pads"), [("3,3", "1,1,1,1"), ("5,7", "6,0,1,4"), ("1,18", "0,9,40,2")])
def test_planar_depthwise_matches_oracle(window, pads):
    nodes = f"c = Conv<group=19, pads=[{pads}]>(x, W, B) y = Relu(c)"
    text = f"(float[n,19,h,w] x, float[19,1,{window}] W, float[19] B) => (y) {{ {nodes} }}"
    sizes = [{"n": 2, "h": 71, "w": 53}, {"n": 1, "h": 2, "w": 150}]
    assert_fuses(
        text, ["FusedConv + relu"], ["depthwise_convolution"], oracle=run_onnxruntime, sizes=sizes, near_misses=False
    )
