"""Reshapes and transposes next to a convolution, with dynamic shapes."""

import numpy as np
import pytest
from networks import Network
from oracle import run_onnxruntime

from opweld.testing import assert_declines

PLUGINS = {"plugins": ["rearrange", "direct_convolution"]}


def test_unfold_with_dynamic_image_size():
    net = Network(["n", 3, "h", "w"])
    sides = net.Div(net.Shape(net.x, start=2), [2])
    pairs = net.Reshape(net.add_conv(net.x, 3, 17), net.Concat([-1, 2], net.Slice(sides, [1], [2]), [2], axis=0))
    target = net.Concat(net.Shape(net.x, end=1), [17, -1, 4], axis=0)
    net.Transpose(net.Reshape(net.Transpose(pairs, perm=[0, 2, 1, 3]), target), perm=[0, 3, 2, 1])
    sizes = [{"n": 3, "h": 6, "w": 10}, {"n": 1, "h": 2, "w": 2}]
    net.assert_fuses({"Rearrange": 1, "Reshape": 0, "Transpose": 0}, ["deferred_moves"], sizes=sizes, near_misses=True)


def test_fold_before_convolution():
    net = Network(["n", 4, 15, 17])
    pairs = net.Transpose(net.Reshape(net.Transpose(net.x, perm=[0, 3, 2, 1]), [-1, 5, 2, 2]), perm=[0, 2, 1, 3])
    net.add_conv(net.Reshape(pairs, [-1, 17, 6, 10]), 17, 9)
    net.assert_fuses(
        ["Rearrange", "Conv"], plugins=["defer_moves", "deferred_moves", "direct_convolution"], near_misses=True
    )


def test_channel_shuffle_is_declined():
    net = Network(["n", 12, 5, 7])
    groups = net.Transpose(net.Reshape(net.x, [0, 3, 4, 5, 7]), perm=[0, 2, 1, 3, 4])
    net.add_conv(net.Reshape(groups, [0, 12, 5, 7]), 12, 9)
    assert_declines(net.build_model(), "splits only the channels", "defer_moves", oracle=run_onnxruntime)


def test_chain_without_convolution_is_not_fused():
    net = Network(["n", 12, 5, 7])
    net.Reshape(net.Transpose(net.Reshape(net.x, [0, 3, 4, 35]), perm=[0, 2, 1, 3]), [0, -1])
    net.assert_fuses({"Rearrange": 0, "Transpose": 1})


@pytest.mark.parametrize("seed", range(30))
def test_random_steps(seed):
    """Some of the sizes divide each other, and some do not."""
    rng = np.random.default_rng(seed)
    net = Network([2, 3, 4, 10], seed)
    x = net.add_conv(net.x, 3, 9)
    for _ in range(3):
        rank = int(rng.integers(2, 8))
        axes, factors = rng.integers(rank, size=7), np.array([2, 3, 3, 2, 2, 2, 5])
        x = net.Reshape(x, [int(factors[axes == axis].prod()) for axis in range(rank)])
        x = net.Transpose(x, perm=rng.permutation(rank))
    net.assert_fuses(["Conv", "Rearrange"], **PLUGINS)
