"""The paired GEMM has the rounding error of the reference GEMM, at any scale of the operands."""

import numpy as np
import pytest
from networks import Network
from oracle import run_onnxruntime

from opweld.testing import Runner, assert_declines
from opweld_native import _native

CHANNELS, FILTERS, PIXELS = 131, 150, 23


@pytest.fixture(autouse=True)
def enable_pairing(monkeypatch):
    monkeypatch.setattr(_native, "has_spare_adders", lambda: True)


def run_matmul(x, weights, variant="paired"):
    """[pixels, channels] times [channels, filters]."""
    net = Network([1, len(weights), "pixels"])
    net.Conv(net.x, weights.T[:, :, None].astype(np.float32))
    runner = Runner(net.build_model(), ["conv"])
    assert [item.applied for item in runner.report.passes if item.name == "conv_paired"] == [1]
    assert [step.variant for step in runner.report.steps] == [variant]
    return runner.run({net.x: x.T[None].astype(np.float32)})[0][0].T


@pytest.fixture
def operands():
    rng = np.random.default_rng(0)
    return rng.standard_normal((PIXELS, CHANNELS), np.float32), rng.standard_normal((CHANNELS, FILTERS), np.float32)


@pytest.mark.parametrize(
    ("channels", "filters", "window", "attrs"),
    [
        (95, 97, 1, {}),
        (96, 130, 3, {"strides": [2, 1]}),
        (1057, 70, 1, {"strides": [1, 2]}),
        (64, 241, 2, {"dilations": [1, 2]}),
    ],
)
def test_layers(channels, filters, window, attrs):
    net = Network(["n", channels, "h", "w"])
    shortcut = net.add_conv(net.x, channels, filters, window, **attrs)
    net.Sigmoid(net.Relu(net.Add(net.add_conv(net.x, channels, filters, window, **attrs), shortcut)))
    sizes = [{"n": 2, "h": 9, "w": 17}, *({"n": 1, "h": 1, "w": width} for width in range(1, 11))]
    report = net.assert_fuses(
        ["FusedConv", "FusedConv + add + relu + sigmoid"], plugins=["conv"], sizes=sizes, tolerance=1e-5
    )
    assert [item.applied for item in report.passes if item.name == "conv_paired"] == [2]
    assert [step.variant for step in report.steps] == ["paired", "paired"]


@pytest.mark.parametrize("scaled_axis", ["nothing", "pixels", "filters", "channels", "inputs", "weights", "offset"])
def test_error_is_within_float32_rounding(operands, scaled_axis):
    x, weights = operands
    rng = np.random.default_rng(1)
    per_channel = np.float32(10) ** rng.uniform(-4, 4, CHANNELS).astype(np.float32)
    if scaled_axis == "pixels":
        x *= np.logspace(-30, 30, PIXELS, dtype=np.float32)[:, None]
    if scaled_axis == "filters":
        weights *= np.logspace(-22, 2, FILTERS, dtype=np.float32)  # much larger floats are integers, which are refused
    if scaled_axis in ("channels", "inputs"):
        x *= per_channel
    if scaled_axis in ("channels", "weights"):
        weights /= per_channel[:, None]
    if scaled_axis == "offset":
        x += 100
    x, weights = x.astype(np.float64), weights.astype(np.float64)
    assert (abs(run_matmul(x, weights) - x @ weights) / (abs(x) @ abs(weights))).max() < 2e-6


def test_the_guard_passes_typical_pixels_to_the_paired_gemm(operands):
    """Scaling by 2**60 is exact and forces the fallback, so only the paired GEMM can change a pixel's rounding."""
    x, weights = operands
    actual, fallback = (run_matmul(x * scale, weights) / scale for scale in (1.0, 2.0**60))
    assert (actual != fallback).any(axis=1).all()
    np.testing.assert_allclose(actual, fallback, atol=1e-3)


def test_zeros_infinities_and_small_integers_are_as_in_the_reference_gemm(operands):
    x, weights = np.round(operands[0] * 3), np.round(operands[1] * 9)
    x[1], weights[:, 2], weights[3] = 0, 0, 0
    x[4, 5], x[6, 7], x[8, 9], x[10, 3], x[11, 3] = np.inf, -np.inf, np.nan, 1e30, np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(run_matmul(x, weights, "plain"), np.einsum("pc,cf->pf", x, weights))


def test_sparse_weights_keep_their_small_inputs_exact(operands):
    x = operands[0] * np.logspace(-10, 10, CHANNELS, dtype=np.float32)
    np.testing.assert_array_equal(run_matmul(x, np.eye(CHANNELS), "plain"), x)


def test_weights_that_are_not_finite(operands):
    x, weights = operands
    weights[2, 3] = np.inf
    np.testing.assert_allclose(run_matmul(x, weights, "plain"), x @ weights, atol=1e-4)


def test_small_weights_are_refused():
    net = Network([1, 24, 5, 7])
    net.add_conv(net.x, 24, 200)
    assert_declines(net.build_model(), "too small to gain", "conv_paired", oracle=run_onnxruntime)
