"""Each rewrite applies, declines with its reason, and preserves the outputs."""

import itertools

import numpy as np
import pytest
from networks import Network, draw_with_non_finite
from oracle import run_onnxruntime

from opweld.testing import assert_declines

IMAGE = ["n", 6, "h", "w"]
FOLD = {"plugins": ["conv_fold"], "near_misses": True}
CONV = {"plugins": ["conv"]}


def assert_refusal(net, reason, by, *outputs):
    assert_declines(net.build_model(*outputs), reason, by, oracle=run_onnxruntime, **CONV)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("shape", "group", "bias"), [([2, 6, 9], 1, True), ([2, 6, 7, 9], 2, False), ([2, 6, 4, 5, 7], 2, True)]
)
def test_batch_norm_scale_and_shift(op, shape, group, bias):
    net = Network(shape)
    per_channel = [10] + [1] * (len(shape) - 2)
    y = net.add_batch_norm(net.add_conv(net.x, 6, 10, 3, bias, op, group=group), 10)
    y = net.Sub(net.draw_normal(*per_channel), net.Mul(net.draw_normal(1, *per_channel), y))
    net.Add(net.Sub(y, 0.5), net.draw_normal(*per_channel))
    net.assert_fuses([op], **FOLD)


def test_division():
    net = Network(IMAGE)
    net.Div(net.add_conv(net.x, 6, 7), abs(net.draw_normal(7, 1, 1)) + 1)
    net.assert_fuses(["Conv"], plugins=["conv_fold"])


@pytest.mark.parametrize(
    ("constant", "reason"),
    [
        (np.ones(7, np.float32), "expected a scalar or per-channel constant"),
        (np.ones([1] * 5, np.float32), "expected a scalar or per-channel constant"),
        (np.float32(np.inf), "would not be finite"),
    ],
)
def test_constants_that_do_not_fold(constant, reason):
    net = Network([2, 6, 5, 7])
    net.Mul(net.add_conv(net.x, 6, 7), constant)
    assert_refusal(net, reason, "conv_fold")


def test_graph_output_is_not_folded():
    net = Network(IMAGE)
    y = net.add_conv(net.x, 6, 7)
    assert_refusal(net, "is a graph output", "conv_fold", y, net.add_batch_norm(y, 7))


def test_zero_pad():
    net = Network(IMAGE)
    net.add_conv(net.Pad(net.Pad(net.x, [0, 0, 1, 2, 0, 0, 0, 3]), [2, 1], 0.0, [-2]), 6, 7, 3, strides=[2, 1])
    net.assert_fuses(["Conv"], **FOLD)


@pytest.mark.parametrize(
    ("inputs", "mode", "attrs", "reason"),
    [
        ([[0, 0, 1, 1] * 2, 1.0], "constant", {}, "expected zero padding"),
        ([[0, 0, 1, 1] * 2], "reflect", {}, "expected zero padding"),
        ([[1, 0, 1, 1] * 2], "constant", {}, "no batch or channel padding"),
        ([[0, 0, -1, 1] * 2], "constant", {}, "non-negative pads"),
        ([[0, 0, 1, 1] * 2], "constant", {"auto_pad": "SAME_UPPER"}, "expected auto_pad NOTSET or VALID"),
    ],
)
def test_pads_that_do_not_fold(inputs, mode, attrs, reason):
    net = Network([2, 6, 8, 9])
    net.add_conv(net.Pad(net.x, *inputs, mode=mode), 6, 7, 3, **attrs)
    assert_refusal(net, reason, "conv_fold")


def test_residual_and_activations_keep_their_order():
    net = Network(IMAGE)
    net.Tanh(net.Add(net.x, net.Relu(net.add_conv(net.x, 6, 6, 3))))
    net.assert_fuses(["FusedConv + relu + add + tanh"], ["direct_convolution"], near_misses=True, **CONV)


def test_unnamed_dimensions_are_not_equal():
    net = Network([1, 6, "?", "?"])
    other = net.add_input([1, 6, "?", "?"])
    net.Add(net.add_conv(net.x, 6, 6), other)
    values = {net.x: net.draw_normal(1, 6, 1, 5), other: net.draw_normal(1, 6, 4, 5)}
    assert_declines(net.build_model(), "may enlarge", "conv_post_ops", oracle=run_onnxruntime, values=values, **CONV)


def test_activation_after_concat():
    net = Network(IMAGE)
    net.Relu(net.Concat(net.add_conv(net.x, 6, 5), net.add_conv(net.x, 6, 9, 3), axis=1))
    net.assert_fuses(["FusedConv + relu", "FusedConv + relu", "Concat"], near_misses=True, **CONV)


def test_concat_with_non_conv_input_is_refused():
    net = Network(IMAGE)
    net.Relu(net.Concat(net.add_conv(net.x, 6, 5), net.x, axis=1))
    assert_refusal(net, "Concat input 1 is not produced by a convolution", "conv_post_ops")


@pytest.mark.parametrize("shape", [IMAGE, ["n", 6, "w"]])
@pytest.mark.parametrize("shortcut", [False, True])
def test_squeeze_excite(shape, shortcut):
    net = Network(shape)
    gated = net.Mul(net.add_squeeze_excite_gate(net.x, 6, 4), net.x)
    if shortcut:
        net.Add(net.x, gated)
    net.assert_fuses(["SqueezeExcite"], ["squeeze_excite"], near_misses=True, **CONV)


@pytest.mark.parametrize("axes", [[-1, 2], [2]])
def test_squeeze_excite_with_reduce_mean(axes):
    net = Network(IMAGE)
    net.Mul(net.x, net.Sigmoid(net.add_conv(net.add_conv(net.ReduceMean(net.x, axes), 6, 4), 4, 6)))
    if len(axes) == 2:
        net.assert_fuses(["SqueezeExcite"], **CONV)
    else:
        assert_refusal(net, "mean over all spatial axes", "squeeze_excite")


def test_scalar_gate_is_refused():
    net = Network(IMAGE)
    net.Mul(net.x, net.Sigmoid(net.add_conv(net.add_conv(net.GlobalAveragePool(net.x), 6, 4), 4, 1)))
    assert_refusal(net, "one gate per channel", "squeeze_excite")


def test_gate_of_expanding_conv_becomes_post_op():
    net = Network(IMAGE)
    y = net.add_conv(net.x, 6, 21)
    net.Mul(y, net.add_squeeze_excite_gate(y, 21, 4))
    net.assert_fuses(["GlobalAveragePool", "ConvChain", "FusedConv + mul"], **CONV)


@pytest.mark.parametrize(
    ("window", "stride", "pads", "output_padding"),
    [
        (window, stride, pads, output_padding)
        for (window, stride), pads, output_padding in itertools.product(
            [([2, 2], 2), ([4, 6], 2), ([3, 9], 3), ([3, 2], 1)], [[0] * 4, [1, 0, 1, 3], [2, 3, 0, 1]], [0, 1]
        )
        if output_padding < stride
    ],
)
def test_transposed_convolution_by_phases(window, stride, pads, output_padding):
    net = Network([2, 6, 7, 9])
    net.Relu(
        net.add_conv(
            net.x,
            6,
            5,
            window,
            op="ConvTranspose",
            strides=[stride] * 2,
            pads=pads,
            output_padding=[output_padding] * 2,
        )
    )
    net.assert_fuses({"FusedConv + relu": 1, "DepthToSpace": int(stride > 1)}, ["direct_convolution"], **CONV)


def test_kernel_size_not_divisible_by_stride_is_refused():
    net = Network([2, 6, 7, 9])
    net.add_conv(net.x, 6, 5, 3, op="ConvTranspose", strides=[2, 2])
    assert_declines(
        net.build_model(), "divisible by the stride", values={net.x: draw_with_non_finite}, oracle=run_onnxruntime
    )


def test_residual_add_runs_after_depth_to_space():
    net = Network([2, 6, 7, 9])
    net.Add(net.add_conv(net.x, 6, 5, 2, op="ConvTranspose", strides=[2, 2]), net.add_input([2, 5, 14, 18]))
    net.assert_fuses(["FusedConv", "DepthToSpace", "Add"], **CONV)


def test_few_filter_conv_moves_before_depth_to_space():
    net = Network(IMAGE)
    y = net.Relu(net.add_conv(net.x, 6, 7, 2, op="ConvTranspose", strides=[2, 2]))
    net.Sigmoid(net.add_conv(y, 7, 1, 2, op="ConvTranspose", strides=[2, 2]))
    net.assert_fuses({"ConvChain": 1, "FusedConv": 0}, **CONV)


@pytest.mark.parametrize(
    ("attrs", "reason"),
    [
        ({"group": 2}, "expected group and dilations of 1"),
        ({"strides": [1, 2]}, "equal, positive strides"),
        ({"auto_pad": "SAME_UPPER"}, "expected explicit pads"),
    ],
)
def test_transposed_convolutions_without_phases(attrs, reason):
    net = Network(IMAGE)
    net.Relu(net.add_conv(net.x, 6, 4, 3, op="ConvTranspose", **attrs))
    assert_refusal(net, reason, "conv_transpose_subpixel")


@pytest.mark.parametrize(
    ("window", "stride", "pads", "output_padding"), [(16, 8, [4, 4], 0), (6, 3, [0, 2], 1), (3, 1, [1, 0], 0)]
)
def test_transposed_convolution_1d(window, stride, pads, output_padding):
    net = Network(["n", 6, "length"])
    net.Relu(
        net.add_conv(
            net.x, 6, 11, window, op="ConvTranspose", strides=[stride], pads=pads, output_padding=[output_padding]
        )
    )
    net.assert_fuses({"FusedConv + relu": 1}, ["direct_convolution"])


def test_pixel_shuffle_reorders_filters():
    net = Network(IMAGE)
    net.DepthToSpace(net.Tanh(net.add_conv(net.x, 6, 45)), blocksize=3, mode="CRD")
    report = net.assert_fuses(["FusedConv + tanh", "DepthToSpace"], near_misses=True, **CONV)
    assert "conv_pixel_shuffle" in [item.name for item in report.passes if item.applied]
    net = Network(IMAGE)
    net.DepthToSpace(net.Add(net.add_conv(net.x, 6, 8), net.add_input([8, 1, 1])), blocksize=2, mode="CRD")
    assert_refusal(net, "cannot be reordered", "conv_pixel_shuffle")
