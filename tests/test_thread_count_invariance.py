"""The native kernels give the same bits for every thread count, since a request's thread count depends on the load."""

import numpy as np
import pytest
from networks import Network

import opweld

THREAD_COUNTS = [2, 3, 7, 16, 64]


def assert_thread_count_invariant(net, x):
    model = net.build_model().SerializeToString()

    def run_model(thread_count):
        return opweld.InferenceSession(model, opweld.SessionOptions(thread_count)).run(None, {net.x: x})[0]

    expected = run_model(1)
    assert np.isfinite(expected).all()
    assert expected.std() > 0
    for thread_count in THREAD_COUNTS:
        np.testing.assert_array_equal(run_model(thread_count), expected, err_msg=f"{thread_count=}")


@pytest.mark.parametrize("shape", [(1, 3, 101, 67), (3, 3, 23, 131), (7, 3, 37, 29)])
def test_convolution_chain(shape):
    net = Network(shape)
    y = net.HardSwish(net.add_conv(net.x, 3, 19, 3, strides=[2, 1]))
    expanded = net.Relu(net.add_depthwise(net.Relu(net.add_conv(y, 19, 53)), 53, 5))
    y = net.Add(net.add_conv(net.Mul(expanded, net.add_squeeze_excite_gate(expanded, 53, 13)), 53, 19), y)
    y = net.add_conv(net.HardSwish(net.add_depthwise(y, 19, strides=[2, 2])), 19, 83)
    net.MaxPool(net.add_depthwise(y, 83), kernel_shape=[3, 2])
    assert_thread_count_invariant(net, net.draw_normal(*shape))


@pytest.mark.parametrize("has_outlier", [False, True])
@pytest.mark.parametrize(
    ("shape", "filters", "group"), [((1, 45, 37, 50), 83, 1), ((1, 131, 7, 11), 147, 1), ((2, 192, 13, 9), 144, 3)]
)
def test_winograd(shape, filters, group, has_outlier):
    """An outlier sends its tiles to the guard's fallback."""
    net = Network(shape)
    net.Relu(net.add_conv(net.x, shape[1], filters, 3, group=group))
    x = net.draw_normal(*shape)
    x[0, 1, 3, 5] = 1e6 if has_outlier else 1
    assert_thread_count_invariant(net, x)


def test_pointwise_convolution_with_few_pixels():
    net = Network([1, 811, 5, 7])
    net.GlobalAveragePool(net.HardSwish(net.add_conv(net.x, 811, 333)))
    assert_thread_count_invariant(net, net.draw_normal(1, 811, 5, 7))


@pytest.mark.parametrize("row_count", [1, 13, 211])
def test_fully_connected_layers(row_count):
    net = Network(["rows", 811])
    y = net.Relu(net.Add(net.MatMul(net.x, net.draw_normal(811, 1013)), net.draw_normal(1013)))
    net.Add(net.MatMul(y, net.draw_normal(1013, 811)), net.x)
    assert_thread_count_invariant(net, net.draw_normal(row_count, 811))
