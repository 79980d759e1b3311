"""Winograd's convolution against ONNX Runtime, and the cost model's choices."""

import numpy as np
import pytest
from networks import Network, draw_with_non_finite
from oracle import run_onnxruntime

import opweld
from opweld.testing import Runner, assert_declines

SETTINGS = {"plugins": ["conv", "winograd"], "tolerance": 1e-5}


@pytest.mark.parametrize("seed", range(24))
def test_random_layers(seed):
    rng = np.random.default_rng(seed)
    channels, filters = map(int, rng.choice([17, 24, 32, 45, 80, 130], 2))
    net = Network(["n", channels, "h", "w"], seed)
    net.add_conv(net.x, channels, filters, 3, seed % 2, pads=rng.choice([0, 1, 1, 2, 5], 4).tolist())
    options = opweld.SessionOptions()
    options.intra_op_num_threads = 1 + seed % 3
    sizes = [dict(zip("nhw", shape, strict=True)) for shape in [(1, 3, 4), (3, 6, 9), (2, 29, 22), (0, 5, 4)]]
    net.assert_fuses(
        ["WinogradConv"], ["winograd_convolution"], sizes=sizes, options=options, plugins=["winograd"], tolerance=1e-5
    )


@pytest.mark.parametrize(("channels", "height", "width"), [(144, 3, 4), (40, 19, 26)], ids=["2x2", "4x4"])
def test_the_guard_passes_typical_tiles_to_winograd(channels, height, width):
    """Scaling by 2**112 is exact and forces the fallback, so only Winograd's transforms can change the rounding."""
    net = Network(["n", channels, "h", "w"])
    net.Conv(net.x, net.draw_normal(128, channels, 3, 3))
    runner = Runner(net.build_model(), ["winograd"])
    x = np.random.default_rng(1).standard_normal((1, channels, height + 2, width + 2), np.float32)
    actual, fallback = (runner.run({net.x: x * scale})[0] / scale for scale in (1.0, 2.0**112))
    assert [step.kernel for step in runner.report.steps] == ["winograd_convolution"]
    assert (actual != fallback).any(axis=1).all()
    np.testing.assert_allclose(actual, fallback, atol=1e-4 * abs(fallback).max())


def test_post_ops():
    net = Network(["n", 35, "h", "w"])
    y = net.Relu(net.add_conv(net.x, 35, 35, 3))
    y = net.HardSwish(net.Add(net.add_conv(net.Sigmoid(net.add_conv(y, 35, 35, 3)), 35, 35, 3), y))
    net.Add(net.Mul(net.add_conv(y, 35, 35, 3), net.add_input(["n", 35, 1, 1])), net.x)
    kinds = ["relu", "sigmoid", "add + hard_swish", "mul + add"]
    net.assert_fuses([f"WinogradConv + {kind}" for kind in kinds], **SETTINGS)


@pytest.mark.parametrize("channels", [144, 512])
def test_tile_size_is_selected_per_request(channels):
    """One size of tile is prepared at load, and the other when it is first needed."""
    net = Network(["n", channels, "h", "w"])
    net.add_conv(net.x, channels, 128, 3)
    net.assert_fuses(["WinogradConv"], sizes=[{"n": 1, "h": 3, "w": 4}, {"n": 1, "h": 17, "w": 14}], **SETTINGS)


@pytest.mark.parametrize(
    ("shape", "attrs", "reason"),
    [
        ([1, 3, 20, 21], {}, "not profitable"),
        ([1, 256, 2, 1], {}, "not profitable"),
        ([1, 32, 20, 21], {"strides": [1, 2]}, "strides and dilations of 1"),
        ([1, 32, 20, 21], {"dilations": [2, 1]}, "strides and dilations of 1"),
    ],
)
def test_refusals(shape, attrs, reason):
    net = Network(shape)
    net.add_conv(net.x, shape[1], 64, 3, **attrs)
    assert_declines(net.build_model(), reason, "winograd", oracle=run_onnxruntime, **SETTINGS)


def test_non_constant_weights_are_refused():
    net = Network([1, 32, 20, 21])
    net.Conv(net.x, net.add_input([40, 32, 3, 3]))
    assert_declines(net.build_model(), "not constant", "winograd", oracle=run_onnxruntime, **SETTINGS)


@pytest.mark.parametrize("size", [{"n": 1, "h": 3, "w": 5}, {"n": 2, "h": 19, "w": 26}])
def test_non_finite_input_affects_only_its_windows(size):
    net = Network(["n", 40, "h", "w"])
    net.Relu(net.Add(net.add_conv(net.x, 40, 70, 3), net.add_input(["n", 70, "h", "w"])))
    net.assert_fuses(["WinogradConv + add + relu"], values={net.x: draw_with_non_finite}, sizes=[size], **SETTINGS)


@pytest.mark.parametrize(("channels", "filters", "groups"), [(99, 96, 3), (128, 280, 2), (512, 512, 8)])
def test_grouped_convolution(channels, filters, groups):
    net = Network(["n", channels, "h", "w"])
    net.Relu(net.add_conv(net.x, channels, filters, 3, group=groups))
    sizes = [{"n": 1, "h": 5, "w": 6}, {"n": 2, "h": 14, "w": 19}]
    net.assert_fuses(["WinogradConv + relu"], values={net.x: draw_with_non_finite}, sizes=sizes, **SETTINGS)


def test_small_groups_are_refused():
    net = Network([1, 64, 9, 11])
    net.add_conv(net.x, 64, 64, 3, group=8)
    assert_declines(net.build_model(), "at least 16 filters", "winograd", oracle=run_onnxruntime)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (np.round, "integer weights"),
        (abs, "both signs"),
        (lambda w: w * 1e-32, "magnitude"),  # below 2**-100, but the products stay normal
        (lambda w: w * 1e35, "magnitude"),
    ],
)
def test_weights_that_require_the_direct_convolution(change, reason):
    net = Network([1, 32, 20, 21])
    net.Conv(net.x, change(net.draw_normal(40, 32, 3, 3)))
    assert_declines(net.build_model(), reason, "winograd", oracle=run_onnxruntime, **SETTINGS)
