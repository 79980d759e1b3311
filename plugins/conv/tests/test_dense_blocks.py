"""Dense blocks, whose Concats share one buffer."""

import numpy as np
import pytest
from networks import Network
from oracle import run_onnxruntime

import opweld
from opweld.testing import assert_declines


def build_block(is_nested, channels=21, growth=13, window=3, shape=None):
    net = Network(shape or ["n", channels, "h", "w"])
    maps, concats = [net.x], [net.x]
    for index in range(3):
        maps.append(net.LeakyRelu(net.add_conv(concats[-1], channels + index * growth, growth, window)))
        concats.append(net.Concat(*([concats[-1], maps[-1]] if is_nested else maps), axis=1))
    return net, concats


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(("channels", "growth", "window"), [(21, 13, 3), (67, 35, 3), (5, 3, 5)])
def test_block_matches_oracle(is_nested, channels, growth, window):
    net, _ = build_block(is_nested, channels, growth, window)
    sizes = [{"n": 2, "h": 19, "w": 23}, {"n": 1, "h": 1, "w": 1}, {"n": 3, "h": 7, "w": 1}]
    net.assert_fuses({"AppendChannels": 3, "Concat": 0, "MergeMaps": 0}, ["append_channels"], sizes=sizes)


def test_near_misses():
    net, _ = build_block(True, 5, 3)
    net.assert_fuses({"AppendChannels": 3}, near_misses=True)


def test_intermediate_outputs_are_preserved():
    net, concats = build_block(True)
    model, feeds = net.build_model(*concats[1:]), {"x0": net.draw_normal(2, 21, 9, 11)}
    session = opweld.InferenceSession(model)
    assert [step.op for step in session.explain().steps].count("AppendChannels") == 3
    for actual, expected in zip(session.run(None, feeds), run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)


@pytest.mark.parametrize(("channels", "growth"), [(21, 13), (67, 35)])
def test_unwritten_channels_do_not_affect_results(channels, growth):
    net, _ = build_block(True, channels, growth)
    session, x = opweld.InferenceSession(net.build_model()), net.draw_normal(1, channels, 18, 22)
    (expected,) = session.run(None, {"x0": x})
    session.run(None, {"x0": x * np.nan})  # its buffer is reused
    np.testing.assert_array_equal(session.run(None, {"x0": x})[0], expected)
    assert np.isfinite(expected).all()


def test_pointwise_block_is_left_to_chains():
    net, _ = build_block(True, window=1)
    net.assert_fuses({"AppendChannels": 0})


def test_unknown_channel_count_is_refused():
    net, _ = build_block(True, shape=[2, "c", 7, 9])
    assert_declines(
        net.build_model(), "constant, positive channel", "conv_dense_blocks", oracle=run_onnxruntime, sizes=[{"c": 21}]
    )


def test_mismatched_shapes_raise():
    net = Network([1, 8, "h", "w"])
    first = net.Concat(net.x, net.add_conv(net.x, 8, 8, 3), axis=1)
    net.Concat(first, net.add_conv(first, 16, 8, 3), net.add_input([1, 8, "a", "b"]), axis=1)
    session = opweld.InferenceSession(net.build_model())
    with pytest.raises(opweld.RunError, match=r"AppendChannels.*must be equal except on axis 1"):
        session.run(None, {"x0": net.draw_normal(1, 8, 5, 6), "x1": net.draw_normal(1, 8, 5, 1)})
