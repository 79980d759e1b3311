"""Consecutive linear convolutions, and fully connected layers next to convolutions."""

import numpy as np
import pytest
from networks import Network
from oracle import run_onnxruntime

import opweld
from opweld.testing import assert_declines

UNCHAINED = opweld.SessionOptions(disabled_passes=["conv_chains"])


def make_network():
    return Network(["n", 6, "h", "w"])


@pytest.mark.parametrize(("window", "attrs"), [(1, {"bias": False}), (5, {"strides": [2, 1]})])
def test_linear_convolutions_merge(window, attrs):
    net = make_network()
    net.Relu(net.add_conv(net.add_conv(net.x, 6, 40, window, **attrs), 40, 7))
    net.assert_fuses(["FusedConv + swish + linear + relu"], ["direct_convolution"], near_misses=True)


def test_merged_layer_maps_infinity_to_nan():
    net = make_network()
    net.Relu(net.add_conv(net.add_conv(net.add_conv(net.x, 6, 50), 50, 40), 40, 7))
    x = net.draw_normal(1, 6, 2, 3)
    x[0, 4, 1, :2] = np.inf, -np.inf
    session = opweld.InferenceSession(net.build_model().SerializeToString())
    assert [step.op for step in session.explain().steps] == ["FusedConv"]
    assert (np.isnan(session.run(None, {net.x: x})[0]) == np.isinf(x).any(1)).all()


def test_positive_weights_are_not_merged():
    net = make_network()
    net.Conv(net.Conv(net.x, abs(net.draw_normal(40, 6, 1, 1))), abs(net.draw_normal(7, 40, 1, 1)))
    assert_declines(net.build_model(), "keep its sign", "conv_merge_linear", oracle=run_onnxruntime)


def test_bottleneck_is_not_merged():
    net = Network([2, 70, 3, 5])
    net.add_conv(net.add_conv(net.x, 70, 4), 4, 90)
    assert_declines(net.build_model(), "not profitable", "conv_merge_linear", oracle=run_onnxruntime)


def test_integer_weights_are_not_merged():
    """The first layer takes the difference of two timestamps."""
    net = Network([1, 2, 3, 5])
    net.add_conv(net.Conv(net.x, np.float32([[1, -1], [-2, 2]] * 20).reshape(40, 2, 1, 1)), 40, 7)
    values = {net.x: lambda rng, shape: 2**22 + rng.integers(0, 9, shape)}
    assert_declines(
        net.build_model(), "exactly representable", "conv_merge_linear", oracle=run_onnxruntime, values=values
    )


@pytest.mark.parametrize(("size", "inputs"), [(1e-25, 1e30), (1e-21, 1e30)])
def test_weights_whose_product_underflows(size, inputs):
    net = make_network()
    net.Conv(
        net.Conv(net.x, net.draw_normal(40, 6, 1, 1) * np.float32(size)),
        net.draw_normal(7, 40, 1, 1) * np.float32(size),
    )
    values = {net.x: lambda rng, shape: rng.standard_normal(shape) * inputs}
    assert_declines(net.build_model(), "underflow float32", "conv_merge_linear", oracle=run_onnxruntime, values=values)


def reshape_to_tokens(net, image):
    return net.Transpose(net.Reshape(image, [0, 0, -1]), perm=[0, 2, 1])


def reshape_to_image(net, tokens, channels):
    target = net.Concat(net.Shape(net.x, end=1), [channels], net.Shape(net.x, start=2), axis=0)
    return net.Reshape(net.Transpose(tokens, perm=[0, 2, 1]), target)


def add_fc(net, x, k, columns):
    return net.Add(net.MatMul(x, net.draw_normal(k, columns) / 3), net.draw_normal(columns))


@pytest.mark.parametrize("shape", [["n", 6, "h", "w"], ["n", 6, 5, 7]])
def test_token_block_fuses_into_one_chain(shape):
    net = Network(shape)
    tokens = reshape_to_tokens(net, net.x)
    mixed = net.add_depthwise(reshape_to_image(net, add_fc(net, tokens, 6, 19), 19), 19)
    net.Add(add_fc(net, net.Tanh(reshape_to_tokens(net, mixed)), 19, 6), tokens)
    net.assert_fuses({"FC": 0, "FusedConv + tanh": 1, "FusedConv + add": 1}, options=UNCHAINED, near_misses=True)
    net.assert_fuses({"ConvChain": 1, "FusedConv": 0}, ["layer_chain"])


def test_nhwc_block_fuses_into_one_chain():
    net = Network(["n", 6, "h", "w"])
    hidden = net.Clip(add_fc(net, net.Transpose(net.x, perm=[0, 2, 3, 1]), 6, 19), -0.5, 1.5)
    scaled = net.Mul(net.draw_normal(6), add_fc(net, hidden, 19, 6))
    net.Add(net.x, net.Transpose(scaled, perm=[0, 3, 1, 2]))
    net.assert_fuses({"FC": 0, "FusedConv + clip": 1, "FusedConv + add": 1}, options=UNCHAINED, near_misses=True)
    net.assert_fuses({"ConvChain": 1, "Mul": 0}, sizes=[{"n": 2, "h": 5, "w": 7}, {"n": 2, "h": 0, "w": 7}])


def test_nhwc_fc_with_a_spatial_operand_is_retained():
    net = Network([2, 5, 7, 6])
    net.Transpose(net.Mul(add_fc(net, net.x, 6, 19), net.draw_normal(7, 1)), perm=[0, 3, 1, 2])
    net.assert_fuses({"FC": 1})


def test_fc_merges_with_pointwise_consumer():
    net = make_network()
    net.add_conv(reshape_to_image(net, add_fc(net, reshape_to_tokens(net, net.x), 6, 40), 40), 40, 7)
    net.assert_fuses({"FC": 0, "FusedConv": 1, "Conv": 0, "ConvChain": 0})


def test_non_spatial_reshape_is_refused():
    net = Network([2, 12, 6])
    image = net.Reshape(net.Transpose(add_fc(net, net.x, 6, 8), perm=[0, 2, 1]), [2, 4, 8, 3])
    net.add_depthwise(image, 4, [3, 2])
    assert_declines(net.build_model(), "flatten the spatial axes", "conv_of_tokens", oracle=run_onnxruntime)
