"""The kernels, alone and chained, on seeded random layers against ONNX Runtime."""

import numpy as np
import pytest
from networks import Network, draw_with_non_finite
from oracle import run_onnxruntime

import opweld
from opweld.testing import Runner, assert_declines, assert_fuses, parse

CHANNELS = [1, 2, 3, 5, 8, 13, 16, 24, 40, 67, 96]


def make_thread_settings(count):
    options = opweld.SessionOptions(int(count), disabled_passes=["conv_few_filters"])
    return {"plugins": ["conv"], "options": options}


def draw_window(rng, axes):
    window, dilations = rng.choice([1, 2, 3, 3, 5, 7], axes), rng.choice([1, 1, 1, 2], axes)
    attrs = {
        "strides": rng.choice([1, 1, 2, 3], axes),
        "dilations": dilations,
        "pads": rng.choice([0, 0, 1, 2, 4], 2 * axes),
    }
    sizes = (window - 1) * dilations + rng.choice([1, 2, 5, 12, 31], axes)
    return window.tolist(), {name: item.tolist() for name, item in attrs.items()}, sizes.tolist()


def add_random_post_ops(net, y, channels):
    per_channel = [channels] + [1] * (net.rank - 2)
    choices = [
        net.Relu,
        net.Sigmoid,
        lambda y: net.Clip(y, -0.5, 1.5),
        lambda y: net.Add(net.Mul(net.HardSwish(y), float(net.rng.standard_normal())), 0.25),
        lambda y: net.Add(y, net.add_input(["n", *per_channel])),
        lambda y: net.Mul(y, net.add_input(["n", *per_channel])),
        lambda y: net.Mul(y, net.add_input(per_channel)),
    ]
    for index in net.rng.integers(len(choices), size=net.rng.integers(3)):
        y = choices[index](y)
    return y


@pytest.mark.parametrize("seed", range(90))
def test_one_layer(seed):
    rng = np.random.default_rng(seed)
    window, attrs, sizes = draw_window(rng, 1 if seed % 5 == 0 else 2)
    channels, filters = map(int, rng.choice(CHANNELS, 2))
    kernel, group = "direct_convolution", 1
    if seed % 3 == 1:
        kernel, group = "depthwise_convolution", channels + 1
        channels = filters = group
    elif seed % 6 == 2:
        group = int(rng.choice([2, 3, 8]))
        channels, filters = group * int(rng.choice([1, 3, 17])), group * int(rng.choice([2, 4, 19]))
    net = Network(["n", channels, *sizes], seed)
    add_random_post_ops(
        net, net.add_conv(net.x, channels, filters, window, seed % 4 > 0, group=group, **attrs), filters
    )
    net.assert_fuses({"Add": 0, "Mul": 0}, [kernel], sizes=[{"n": 1}, {"n": 3}], **make_thread_settings(1 + seed % 3))


@pytest.mark.parametrize(
    ("shape", "filters", "window"),
    [
        ([1, 3, 5, 701], 16, 3),
        ([2, 9, 1003], 20, 5),
        ([1, 700, 4, 5], 130, 3),
        ([1, 2100, 2, 3], 70, 1),
        ([0, 3, 4, 5], 6, 3),
    ],
    ids=["long rows", "long signal", "large k", "large k pointwise", "empty"],
)
def test_pixel_and_k_blocking(shape, filters, window):
    net = Network(shape)
    shortcut = net.add_conv(net.add_input([shape[0], 2, *shape[2:]]), 2, filters)
    net.Relu(net.Add(net.add_conv(net.x, shape[1], filters, window), shortcut))
    net.assert_fuses(["Conv", "FusedConv + add + relu"], ["direct_convolution"], **make_thread_settings(2))


def add_random_block(net, x, channels):
    rng, hidden_channels = net.rng, int(net.rng.choice(CHANNELS[1:]))
    strides = rng.choice([1, 1, 1, 2, 3], net.rank - 2).tolist()
    y = net.HardSwish(net.add_conv(x, channels, hidden_channels, int(rng.choice([1, 1, 1, 3]))))
    y = net.Relu(net.add_depthwise(y, hidden_channels, int(rng.choice([1, 3, 3, 5, 7])), strides=strides))
    if rng.random() < 0.3:
        y = net.Mul(y, net.add_squeeze_excite_gate(y, hidden_channels, 5))
    if max(strides) == 1 and rng.random() < 0.6:
        return net.Add(net.add_conv(y, hidden_channels, channels), x), channels
    filters = int(rng.choice(CHANNELS))
    return add_random_post_ops(net, net.add_conv(y, hidden_channels, filters), filters), filters


@pytest.mark.parametrize("seed", range(30))
def test_chains(seed):
    is_1d = seed % 10 == 9
    net, channels = Network(["n", 3, "w"] if is_1d else ["n", 3, "h", "w"], seed), 3
    y = net.x
    for _ in range(3):
        y, channels = add_random_block(net, y, channels)
    shapes = [(1, 83, 101), (2, 37, 21), (3, 9, 130), (6, 1, 1), (1, 120, 1)]
    sizes = [{"n": n, "w": w} | ({} if is_1d else {"h": h}) for n, h, w in shapes]
    net.assert_fuses({"Add": 0, "Relu": 0}, ["layer_chain"], sizes=sizes, **make_thread_settings(1 + seed % 3))


@pytest.mark.parametrize(("window", "dilation"), [(3, 2), (3, 5), (5, 1), (7, 1), (4, 3)])
def test_long_depthwise_rows(window, dilation):
    net = Network([2, 147, 4, "w"])
    span = (window - 1) * dilation
    pads = [span - 1, 1, 1, span - 1]
    net.Add(net.add_depthwise(net.x, 147, window, dilations=[dilation] * 2, pads=pads), net.x)
    net.assert_fuses(["FusedConv + add"], ["depthwise_convolution"], sizes=[{"w": 61}, {"w": 23}])


@pytest.mark.parametrize(("window", "stride", "pad"), [(3, 1, 1), (3, 2, 2), (5, 1, 4), (5, 2, 2), (7, 1, 3)])
def test_every_depthwise_tile_size(window, stride, pad):
    net = Network([1, 19, 3, "w"])
    net.Relu(net.add_depthwise(net.x, 19, window, strides=[1, stride], pads=[window // 2, pad] * 2))
    net.assert_fuses(["FusedConv + relu"], ["depthwise_convolution"], sizes=[{"w": w} for w in range(1, 27 * stride)])


@pytest.mark.parametrize("filters", [24, 56, 90, 224])
def test_panels_of_mixed_widths(filters):
    net = Network([1, 7, 1, "w"])
    shifted = net.Add(net.add_conv(net.x, 7, filters), net.add_input([1, filters, 1, "w"]))
    net.Tanh(net.PRelu(shifted, net.draw_normal(filters, 1, 1)))
    net.assert_fuses(["FusedEpilogue"], ["layer_with_epilogue"], sizes=[{"w": w} for w in (1, 2, 3, 5, 7, 8, 29)])


def test_chain_ends_at_external_consumer():
    net = Network(["n", 5, "h", "w"])
    shared = net.add_depthwise(net.add_conv(net.x, 5, 18), 18)
    last = net.add_depthwise(net.add_conv(shared, 18, 7), 7)
    assert_fuses(
        net.build_model(last, shared),
        ["ConvChain", "ConvChain"],
        oracle=run_onnxruntime,
        near_misses=False,
        plugins=["conv"],
    )


def test_shared_residual_is_not_overwritten():
    net = Network(["n", 5, "h", "w"])
    shortcut = net.add_conv(net.x, 5, 16)
    net.Sub(net.Add(net.add_conv(net.x, 5, 16, 3), shortcut), shortcut)
    net.assert_fuses({"FusedConv + add": 1}, plugins=["conv"])


@pytest.mark.parametrize(
    ("shape", "window", "attrs", "reason"),
    [
        ([2, 4, 5, 6, 7], 3, {}, "rank 3 or 4; got 5"),
        ([2, 4, 41, 43], 3, {"dilations": [12, 12]}, "skip more than 16 input rows"),
    ],
)
@pytest.mark.onednn
def test_fallback_to_onednn(shape, window, attrs, reason):
    net = Network(shape)
    net.Relu(net.add_conv(net.x, 4, 9, window, **attrs))
    report = assert_declines(net.build_model(), reason, "direct_convolution", oracle=run_onnxruntime, plugins=["conv"])
    assert [step.kernel for step in report.steps] == ["fused_onednn_convolution"]


def test_non_constant_weights_are_refused():
    net = Network([2, 4, 5, 6])
    net.Relu(net.Conv(net.x, net.add_input([7, 4, 3, 2])))
    assert_declines(net.build_model(), "not constant", "direct_convolution", oracle=run_onnxruntime, plugins=["conv"])


@pytest.mark.parametrize("group", [1, 4])
@pytest.mark.parametrize(("shape", "message"), [([1, 5, 6, 7], "5 channels, not 4"), ([1, 4, 1, 7], "larger than")])
def test_invalid_input_shape_raises(group, shape, message):
    net = Network(["n", "c", "h", "w"])
    net.add_conv(net.x, 4, 4, [3, 3], group=group)
    with pytest.raises(opweld.RunError, match=message):
        Runner(parse(net.build_model()).model, ["conv"]).run({net.x: net.draw_normal(*shape)})


@pytest.mark.parametrize(("channels", "filters", "groups"), [(16, 2, 2), (24, 24, 6), (20, 10, 5)])
def test_non_finite_input_affects_only_its_group(channels, filters, groups):
    net = Network(["n", channels, 7, 9])
    net.Add(net.add_conv(net.x, channels, filters, 3, group=groups), net.Abs(net.add_input(["n", filters, 7, 9])))
    net.assert_fuses({"FusedConv + add": 1}, ["direct_convolution"], values={net.x: draw_with_non_finite})
