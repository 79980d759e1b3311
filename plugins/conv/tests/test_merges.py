"""Resize and Concat around convolutions: fusions, refusals and outputs."""

import itertools

import numpy as np
import pytest
from networks import Network, draw_with_non_finite
from oracle import run_onnxruntime

import opweld
from opweld.testing import assert_declines

SIZES = [{"n": 2, "h": 5, "w": 7}, {"n": 1, "h": 1, "w": 1}, {"n": 1, "h": 37, "w": 51}]
UNCHAINED = {"options": opweld.SessionOptions(disabled_passes=["conv_chains", "winograd"]), "sizes": SIZES}
MODES = [
    {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"},
    {"mode": "linear"},
    {"mode": "linear", "coordinate_transformation_mode": "align_corners"},
    {"mode": "cubic"},
]


def add_resize(net, x, height_scale=2, width_scale=None, **attrs):
    return net.Resize(x, "", np.float32([1, 1, height_scale, width_scale or height_scale]), **attrs)


def add_upsampled_conv(net, channels, factor=2):
    """A convolution output that is `factor` times as high and wide as x."""
    return net.add_conv(net.Relu(net.Tile(net.x, [1, 1, factor, factor])), 19, channels)


def make_network():
    return Network(["n", 19, "h", "w"])


def get_applied_passes(report):
    return {item.name for item in report.passes if item.applied}


def assert_refusal(net, reason, by, *outputs):
    assert_declines(net.build_model(*outputs), reason, by, oracle=run_onnxruntime, sizes=SIZES[:1])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("window", [1, 3])
def test_conv_of_resized_and_unresized_inputs(mode, window):
    net = make_network()
    middle = add_resize(net, net.Relu(add_upsampled_conv(net, 40)), **mode)
    concatenated = net.Concat(
        add_resize(net, net.x, 4, **mode), net.Relu(add_upsampled_conv(net, 9, 4)), middle, axis=1
    )
    net.Relu(net.add_conv(concatenated, 19 + 9 + 40, 11, window))
    report = net.assert_fuses({"MergeMaps": 1, "Resize": 0, "Concat": 0}, ["merge_maps"], **UNCHAINED)
    assert "conv_before_resize" in get_applied_passes(report)
    net.assert_fuses({"MergeMaps": 0, "Resize": 0}, ["layer_chain"], sizes=SIZES)


@pytest.mark.parametrize(
    ("window", "attrs"),
    [
        ([3, 2], {"pads": [2, 0, 0, 1]}),
        ([1, 5], {"pads": [0, 1, 0, 7], "dilations": [1, 2]}),
        ([2, 4], {"auto_pad": "SAME_LOWER"}),
        ([4, 2], {"auto_pad": "SAME_UPPER", "bias": False}),
        ([2, 2], {"auto_pad": "VALID"}),
    ],
)
def test_kernel_shapes_after_resize(window, attrs):
    net = make_network()
    net.add_conv(add_resize(net, net.x, 3, 2.5, mode="linear"), 19, 13, window, **attrs)
    net.assert_fuses(["Conv", "MergeMaps"], **UNCHAINED)
    net.assert_fuses(["ConvChain"], sizes=SIZES)


@pytest.mark.parametrize(
    ("filters", "window", "attrs"),
    [(3, 3, {}), (1, 9, {"bias": False}), (4, [2, 5], {"pads": [3, 7, 0, 1], "dilations": [3, 2]})],
)
def test_few_filters(filters, window, attrs):
    net = Network(["n", 70, "h", "w"])
    net.Tanh(net.add_conv(net.x, 70, filters, window, **attrs))
    net.assert_fuses(["Conv", "MergeMaps + tanh"], ["merge_maps"], near_misses=filters == 3, **UNCHAINED)
    net.assert_fuses(["ConvChain"], sizes=SIZES[2:], values={net.x: draw_with_non_finite})


@pytest.mark.parametrize(("filters", "factor"), [(3, 1), (19, 2)])
def test_empty_image_with_large_pads(filters, factor):
    net = Network(["n", 70, "h", "w"])
    bias = net.draw_normal(filters)
    net.Conv(add_resize(net, net.x) if factor > 1 else net.x, net.draw_normal(filters, 70, 3, 3), bias, pads=[2] * 4)
    assert_refusal(net, "expected total padding", "conv_before_resize" if factor > 1 else "conv_few_filters")
    (y,) = opweld.InferenceSession(net.build_model().SerializeToString()).run(
        None, {net.x: net.draw_normal(1, 70, 4, 0)}
    )
    np.testing.assert_array_equal(y, np.broadcast_to(bias[:, None, None], (1, filters, 4 * factor + 2, 2)))


def test_few_filters_with_few_channels_are_refused():
    net = Network(["n", 3, "h", "w"])
    net.add_conv(net.x, 3, 2, 3)
    assert_refusal(net, "not profitable", "conv_few_filters")


def test_sizes_from_another_map():
    net = make_network()
    skip = net.add_input(["n", 9, "H", "W"])
    sizes = net.Concat(net.Shape(net.x, end=2), net.Shape(skip, start=2), axis=0)
    net.add_conv(net.Concat(net.Resize(net.x, "", "", sizes, mode="linear"), skip, axis=1), 28, 11)
    sizes = [size | {"H": 13, "W": 6} for size in SIZES]
    net.assert_fuses({"Resize": 0, "Concat": 0}, ["layer_chain"], sizes=sizes, near_misses=True)


def test_non_finite_input_affects_only_its_windows():
    net = make_network()
    net.add_conv(add_resize(net, net.x, 4), 19, 13, 3)
    net.assert_fuses(["ConvChain"], sizes=SIZES[2:], values={net.x: draw_with_non_finite})


def test_zero_weight_sample_is_not_read():
    """The layer makes the largest float overflow, on a pixel that the first row and column do not read."""
    net = Network([1, 19, 2, 2])
    net.Conv(add_resize(net, net.x, 4, **MODES[2]), 2 + net.draw_normal(9, 19, 1, 1) / 9)
    x = net.draw_normal(1, 19, 2, 2)
    x[..., 1, 1] = 3e38
    model = net.build_model().SerializeToString()
    session = opweld.InferenceSession(model)
    assert "conv_before_resize" in get_applied_passes(session.explain())
    actual, expected = session.run(None, {net.x: x})[0], run_onnxruntime(model, {net.x: x})[0]
    np.testing.assert_allclose(actual[:, :, 0], expected[:, :, 0], atol=1e-4)


@pytest.mark.parametrize(
    ("resize", "conv", "reason"),
    [
        ({"height_scale": 0.5}, {}, "area ratio above 1"),
        ({"height_scale": 1.25}, {"window": 3}, "not profitable"),
        ({"mode": "linear", "antialias": 1}, {}, "antialias"),
        ({}, {"window": 3, "strides": [2, 2]}, "expected group and strides of 1"),
        ({}, {"window": 9}, "kernel size of 2 to 7"),
    ],
)
def test_before_resize_refusals(resize, conv, reason):
    net = make_network()
    net.add_conv(add_resize(net, net.x, **resize), 19, 13, **conv)
    assert_refusal(net, reason, "conv_before_resize")


def test_floor_consumer_prevents_reordering():
    net = make_network()
    net.Floor(net.add_conv(add_resize(net, net.x), 19, 13))
    assert_refusal(net, "last bit", "conv_before_resize")


def test_channel_resize_is_refused():
    net = make_network()
    net.add_conv(net.Resize(net.x, "", np.float32([1, 2, 2, 2])), 38, 13)
    assert_refusal(net, "batch or channel dimension", "conv_before_resize")


def test_mismatched_spatial_shapes_raise():
    net = make_network()
    net.add_conv(net.Concat(add_resize(net, net.x), net.add_input(["n", 9, "H", "W"]), axis=1), 28, 11)
    session = opweld.InferenceSession(net.build_model().SerializeToString())
    with pytest.raises(opweld.RunError, match="differ along axis 2"):
        session.run(None, {"x0": net.draw_normal(1, 19, 2, 3), "x1": net.draw_normal(1, 9, 1, 6)})


@pytest.mark.parametrize(("mode", "spatial_dims"), list(itertools.product(MODES[:2], [(10, 14), (1, 14), (1, 1)])))
def test_sum_with_resized_inputs(mode, spatial_dims):
    net = Network([2, 19, "h", "w"])
    lateral = net.add_conv(net.add_input([2, 6, "H", "W"]), 6, 19)
    total = net.Add(add_resize(net, net.x, **mode), lateral)
    net.Sigmoid(net.Add(total, net.Resize(net.add_input([2, 19, 3, 4]), "", "", [2, 19, 10, 14], **mode)))
    settings = UNCHAINED | {"sizes": [{"h": 5, "w": 7, "H": spatial_dims[0], "W": spatial_dims[1]}]}
    net.assert_fuses(["Conv", "MergeMaps + sigmoid"], ["merge_maps"], **settings)
    net.assert_fuses(["ConvChain"], sizes=settings["sizes"])


def test_add_post_op_moves_into_merge():
    net = Network([2, 19, 5, 7])
    net.Relu(net.Add(net.Tanh(net.add_conv(net.add_input([2, 6, 10, 14]), 6, 19)), add_resize(net, net.x)))
    net.assert_fuses(["FusedConv + tanh", "MergeMaps + relu"], options=UNCHAINED["options"], near_misses=True)


def test_concat_is_chainable():
    net = make_network()
    sliced = net.Slice(net.x, [2], [13], [1])
    concatenated = net.Concat(net.Concat(sliced, net.x, axis=-3), net.Relu(net.add_conv(sliced, 11, 70)), axis=1)
    net.add_conv(concatenated, 100, 5)
    net.assert_fuses(["Slice", "FusedConv + relu", "MergeMaps", "Conv"], near_misses=True, **UNCHAINED)
    net.assert_fuses(["Slice", "ConvChain"], sizes=SIZES)


def test_dense_block_needs_no_concat():
    net = make_network()
    x = net.x
    for channels in 19, 28, 37:
        x = net.Concat(x, net.add_conv(net.Relu(net.add_batch_norm(x, channels)), channels, 9), axis=1)
    net.Relu(net.add_batch_norm(x, 46))
    net.assert_fuses({"MergeMaps + relu": 3, "MergeMaps": 3, "Concat": 0}, near_misses=True, **UNCHAINED)
    net.assert_matches_oracle(sizes=SIZES)


@pytest.mark.parametrize("group_size", [8, 29, 32])
def test_channel_shuffle(group_size):
    net = Network(["n", group_size, 5, 7])
    grouped = net.Reshape(
        net.Concat(net.x, net.add_conv(net.x, group_size, group_size), axis=1), [0, 2, group_size, 5, 7]
    )
    net.Relu(net.Reshape(net.Transpose(grouped, perm=[0, 2, 1, 3, 4]), [0, 2 * group_size, 5, 7]))
    net.assert_fuses(["Conv", "MergeMaps", "Relu"], options=UNCHAINED["options"], near_misses=True)
    net.assert_fuses(["ConvChain", "Relu"])


def test_merge_refusals():
    net = make_network()
    net.Concat(net.x, net.Relu(net.x), axis=1)
    assert_refusal(net, "no producer or consumer is a convolution", "conv_merge_maps")
    net.Concat(net.x, net.add_conv(net.x, 19, 3), axis=1)
    assert_refusal(net, "at least 8 channels", "conv_merge_maps")
    net = make_network()
    net.Add(net.add_conv(net.x, 19, 1), add_resize(net, net.Slice(net.x, [0, 0], [1, 1], [2, 3]), 1.5))
    assert_refusal(net, "equal batch and channel dimensions", "conv_merge_maps")


def draw_decoder(rng):
    """Convolutions and merges, on maps large enough for ring buffers and for row and batch parallelism."""
    channels, spatial_dims = int(rng.choice([8, 17, 40])), rng.choice([1, 3, 14, 29], 2)
    net = Network([int(rng.choice([1, 1, 2, 3])), channels, *spatial_dims.tolist()], rng.integers(1000))
    batch, x = net.inputs[0].type.tensor_type.shape.dim[0].dim_value, net.x
    for _ in range(2):
        spatial_dims = np.maximum((spatial_dims * rng.choice([0.6, 1.5, 2, 2, 3])).astype(int), 1) + 1
        target = [batch, channels, *spatial_dims.tolist()]
        x = net.Resize(net.Tanh(net.add_depthwise(x, channels)), "", "", target, **MODES[rng.integers(len(MODES))])
        match rng.integers(3):
            case 0:
                x = net.Add(x, net.add_conv(net.add_input(target), channels, channels))
            case 1:
                x, channels = net.Concat(net.Tanh(net.add_input(target)), x, axis=1), 2 * channels
        filters = int(rng.choice([3, 9, 24, 70]))
        x, channels = net.Tanh(net.add_conv(x, channels, filters, int(rng.choice([1, 3, 5])))), filters
    return net


@pytest.mark.parametrize("seed", range(16))
def test_random_decoders(seed):
    draw_decoder(np.random.default_rng(seed)).assert_matches_oracle(options=opweld.SessionOptions(1 + seed % 3))
