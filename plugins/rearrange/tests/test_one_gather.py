"""Chains of data-movement operators that become one Gather, and those that are declined."""

import numpy as np
import pytest
from networks import Network
from oracle import run_onnxruntime

from opweld.testing import assert_declines

EXACT = {"plugins": ["simplify", "rearrange"], "tolerance": 0}


def add_roll(net, x, axis, shift):
    return net.Concat(net.Slice(x, [shift], [99], [axis]), net.Slice(x, [0], [shift], [axis]), axis=axis)


def add_window_partition(net, x, channels):
    split = net.Transpose(net.Reshape(x, [-1, 2, 3, 5, 4, channels]), perm=[0, 1, 3, 2, 4, 5])
    return net.Reshape(split, [-1, 12, channels])


@pytest.mark.parametrize("batch", ["n", 7])
def test_shifted_windows(batch):
    net = Network([batch, 6, 20, 17])
    add_window_partition(net, add_roll(net, add_roll(net, net.Pad(net.x, [0] * 8), 1, 2), 2, -3), 17)
    net.assert_fuses(["Reshape", "Gather", "Reshape"], ["gather"], near_misses=True, **EXACT)


def test_unfold_between_convolutions_stays_channels_last():
    net = Network(["n", 3, 6, 10])
    pairs = net.Transpose(net.Reshape(net.add_conv(net.x, 3, 17), [-1, 2, 5, 2]), perm=[0, 2, 1, 3])
    net.add_conv(net.Reshape(pairs, [-1, 17, 15, 4]), 17, 7)
    net.assert_fuses(["Conv", "Transpose", "Reshape", "Gather", "Reshape", "Transpose", "Conv"], near_misses=True)


def test_single_copy_is_not_fused():
    net = Network(["n", 6, 20, 17])
    add_window_partition(net, net.x, 17)
    net.assert_fuses(["Reshape", "Transpose", "Reshape"], **EXACT)


def test_external_consumer_ends_chain():
    net = Network(["n", 6, 20, 17])
    rolled = add_roll(net, add_roll(net, net.x, 1, 2), 2, 3)
    net.Add(add_window_partition(net, rolled, 17), net.ReduceMax(rolled, keepdims=0))
    net.assert_fuses({"Gather": 1, "Concat": 0, "Transpose": 1}, **EXACT)


@pytest.mark.parametrize(
    ("channels", "build_input", "reason"),
    [
        (3, lambda net: net.x, "at least 16 elements"),
        (17, lambda net: net.Concat(net.x, net.x, axis=0), "must not operate on the batch axis"),
        (17, lambda net: net.Slice(net.x, [-1], [-99], [2], [-1]), "steps must be positive"),
        (17, lambda net: net.Slice(net.x, [1], [99], [0]), "must be static"),
    ],
)
def test_refusals(channels, build_input, reason):
    net = Network(["n", 6, 20, channels])
    add_window_partition(net, add_roll(net, build_input(net), 1, 2), channels)
    assert_declines(net.build_model(), reason, "one_gather", oracle=run_onnxruntime, sizes=[{"n": 3}], **EXACT)


@pytest.mark.parametrize("seed", range(12))
def test_random_chains(seed):
    rng, shape = np.random.default_rng(seed), [4, 6, 10]
    net = Network(["n", *shape, 16])
    x = net.x
    for _ in range(3):
        order = rng.permutation(3)
        x = net.Transpose(add_roll(net, x, int(rng.integers(1, 4)), int(rng.integers(1, 4))), perm=[0, *order + 1, 4])
        x = net.Reshape(x, [0, *rng.permutation(shape), 16])
    net.assert_fuses({"Gather": 1, "Concat": 0}, **EXACT)
