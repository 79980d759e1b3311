"""Convolution, pooling, resizing, padding and channel normalizations, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
from opweld.testing import Runner, assert_declines, assert_fuses, parse


def format_attributes(attrs):
    items = (f"{name}={value!r}".replace("'", '"') for name, value in (attrs or {}).items())
    return f"<{', '.join(items)}>" if attrs else ""


def assert_both_layouts(op, kernel, shape, attrs=None, dtype="float", opset=19, **inputs):
    """Runs the operator on a dense x and on a channels-last one. Other inputs are arrays, shapes or None."""
    names = {"float32": "float", "int64": "int64", "uint8": "uint8"}
    values = {name: item for name, item in inputs.items() if isinstance(item, np.ndarray)}
    declared = "".join(
        f", {names[item.dtype.name]}{list(item.shape) or ''} {name}" if name in values else f", float{item} {name}"
        for name, item in inputs.items()
        if item is not None
    )
    arguments = "".join(", " + ("" if item is None else name) for name, item in inputs.items())
    call = f"y = {op}{format_attributes(attrs)}(x{arguments})"
    settings = {"plugins": [], "oracle": run_onnxruntime, "near_misses": False, "opset": opset, "values": values}
    assert_fuses(f"({dtype}{shape} x{declared}) => (y) {{ {call} }}", [op], [kernel], **settings)
    last, perm = [shape[0], *shape[2:], shape[1]], [0, len(shape) - 1, *range(1, len(shape) - 1)]
    text = f"({dtype}{last} last{declared}) => (y) {{ x = Transpose<perm={perm}>(last) {call} }}"
    assert_fuses(text, ["Transpose", op], [kernel], **settings)


WINDOWS = [
    ([2, 6, 19], [4], {"strides": [3], "pads": [2, 1]}),
    ([2, 6, 9, 11], [3, 2], {}),
    ([2, 6, 9, 11], [3, 4], {"strides": [2, 3], "pads": [1, 2, 0, 3]}),
    ([2, 6, 9, 11], [2, 3], {"dilations": [3, 2], "pads": [1, 1, 1, 2]}),
    ([2, 6, 9, 11], [4, 3], {"strides": [2, 3], "auto_pad": "SAME_UPPER"}),
    ([2, 6, 9, 11], [4, 3], {"strides": [2, 3], "auto_pad": "SAME_LOWER"}),
    ([2, 6, 9, 11], [4, 3], {"strides": [2, 3], "auto_pad": "VALID"}),
    ([2, 6, 5, 7, 8], [2, 3, 4], {"strides": [1, 2, 3], "pads": [1, 0, 2, 0, 1, 1]}),
]


@pytest.mark.parametrize(("shape", "window", "attrs"), WINDOWS)
@pytest.mark.parametrize("group", [1, 3, 6])
@pytest.mark.onednn
def test_convolutions(shape, window, attrs, group):
    attrs = attrs | {"group": group}
    assert_both_layouts("Conv", "onednn_convolution", shape, attrs, W=[12, 6 // group, *window], B=[12])
    assert_both_layouts("Conv", "onednn_convolution", shape, attrs, w=[6, 6 // group, *window])
    assert_both_layouts("ConvTranspose", "transposed_convolution", shape, attrs, W=[6, 2, *window], b=[2 * group])


@pytest.mark.parametrize(("shape", "window", "attrs"), WINDOWS)
@pytest.mark.parametrize("group", [1, 3])
def test_convolutions_without_onednn(shape, window, attrs, group):
    node = f"Conv{format_attributes(attrs | {'group': group})}(x, w, B)"
    text = f"(float{shape} x, float{[12, 6 // group, *window]} w, float[12] B) => (y) {{ y = {node} }}"
    options = opweld.SessionOptions(pass_set="none", disabled_passes=["onednn_convolution"])
    assert_fuses(text, ["Conv"], ["im2col_convolution"], options=options, oracle=run_onnxruntime, near_misses=False)


@pytest.mark.parametrize("attrs", [{"output_padding": [1, 2]}, {"output_shape": [10, 21]}, {"output_shape": [12, 23]}])
def test_transposed_convolution_with_explicit_output_size(attrs):
    assert_both_layouts(
        "ConvTranspose", "transposed_convolution", [2, 4, 5, 7], attrs | {"strides": [2, 3]}, W=[4, 6, 3, 4], B=[6]
    )


@pytest.mark.parametrize(("shape", "window", "attrs"), WINDOWS)
@pytest.mark.parametrize(("ceil_mode", "channels"), [(0, 21), (1, 21), (0, 3), (1, 1)])
def test_pooling(shape, window, attrs, ceil_mode, channels):
    attrs = attrs | {"kernel_shape": window, "ceil_mode": ceil_mode}
    shape = [shape[0], channels, *shape[2:]]
    for dtype in ("float", "uint8", "int8"):
        assert_both_layouts("MaxPool", "pool", shape, attrs, dtype)
    for count_include_pad in [0] if ceil_mode and "dilations" in attrs else [0, 1]:
        assert_both_layouts("AveragePool", "pool", shape, attrs | {"count_include_pad": count_include_pad})


@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize("channels", [1, 3, 9])
def test_pooling_of_wide_rows(stride, channels):
    attrs = {"kernel_shape": [3, 5], "strides": [2, stride], "pads": [1, 2, 0, 3]}
    for op, dtype in (("MaxPool", "float"), ("MaxPool", "int8"), ("AveragePool", "float")):
        assert_both_layouts(op, "pool", [2, channels, 41, 133], attrs, dtype)


def test_declines_dilated_average_pool_with_ceil_mode_and_count_include_pad():
    node = "AveragePool<kernel_shape=[3], dilations=[2], strides=[2], ceil_mode=1, count_include_pad=1>(x)"
    assert_declines(f"(float[2, 3, 8] x) => (y) {{ y = {node} }}", "requires dilation 1; got 2", "pool", opset=19)


@pytest.mark.parametrize("shape", [[2, 5, 7], [2, 19, 50, 47], [3, 4, 2, 5, 6]])
def test_per_channel_operators(shape):
    channels = [shape[1]]
    assert_both_layouts("GlobalAveragePool", "global_average_pool", shape)
    assert_both_layouts("GlobalMaxPool", "global_max_pool", shape)
    assert_both_layouts("InstanceNormalization", "group_norm", shape, Scale=channels, shift=channels)
    variance = np.linspace(0.5, 2, shape[1], dtype=np.float32)
    assert_both_layouts("BatchNormalization", "batch_norm", shape, S=channels, B=channels, m=channels, V=variance)


def test_group_normalization():
    assert_both_layouts(
        "GroupNormalization", "group_norm", [2, 12, 5, 7], {"num_groups": 3}, opset=21, Scale=[12], Shift=[12]
    )


COORDINATES = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
FILTERS = [
    *(
        {"mode": "nearest", "nearest_mode": mode}
        for mode in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")
    ),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "exclude_outside": 1, "cubic_coeff_a": -0.5},
]


@pytest.mark.parametrize(("coordinates", "attrs"), list(itertools.product(COORDINATES, FILTERS)))
def test_resize(coordinates, attrs):
    attrs = attrs | {"coordinate_transformation_mode": coordinates}
    assert_both_layouts("Resize", "resize", [2, 3, 7, 10], attrs, roi=None, Scales=np.float32([1, 1, 2, 0.75]))
    assert_both_layouts("Resize", "resize", [2, 3, 7, 10], attrs, roi=None, scales=None, sizes=np.int64([2, 3, 5, 23]))


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_with_antialiasing(mode):
    assert_both_layouts(
        "Resize", "resize", [2, 3, 17, 20], {"mode": mode, "antialias": 1}, roi=None, S=np.float32([1, 1, 0.3, 0.6])
    )


@pytest.mark.parametrize("antialias", [0, 1])
def test_downscaling_of_many_rows(antialias):
    attrs = {"mode": "cubic", "antialias": antialias}
    assert_both_layouts("Resize", "resize", [2, 3, 45, 131], attrs, roi=None, S=np.float32([1, 1, 0.4, 0.2]))


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_resize_that_keeps_the_aspect_ratio(policy):
    attrs = {"axes": [3, 2], "keep_aspect_ratio_policy": policy}
    assert_both_layouts(
        "Resize", "resize", [2, 3, 7, 10], attrs, "uint8", roi=None, scales=None, Sizes=np.int64([15, 4])
    )


@pytest.mark.parametrize("scale", [0.2, 0.6, 3.1])
def test_resize_of_long_rows(scale):
    assert_both_layouts(
        "Resize", "resize", [2, 3, 7, 131], {"mode": "cubic"}, roi=None, S=np.float32([1, 1, 1.5, scale])
    )


def test_crop_and_resize():
    attrs = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    roi = np.float32([0, 0, 0.2, -0.1, 1, 1, 1.3, 0.7])
    assert_both_layouts("Resize", "resize", [2, 3, 7, 10], attrs, Roi=roi, scales=None, Sizes=np.int64([2, 3, 5, 6]))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pad(mode):
    value = np.array(1.5, np.float32)
    assert_both_layouts(
        "Pad", "pad", [2, 3, 7, 5], {"mode": mode}, pads=np.int64([0, 1, 2, 4, 1, 0, 3, 1]), Value=value
    )
    assert_both_layouts(
        "Pad", "pad", [2, 3, 7, 5], {"mode": mode}, "uint8", P=np.int64([2, -1, 1, 2]), v=None, A=np.int64([-1, 2])
    )


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_pads_longer_than_the_axis(mode):
    case = parse(f'(float[2, 3] x) => (y) <int64[4] p = {{3, 8, 0, 7}}> {{ y = Pad<mode="{mode}">(x, p) }}', opset=19)
    (feeds,) = case.requests
    np.testing.assert_array_equal(Runner(case.model, []).run(feeds)[0], np.pad(feeds["x"], [(3, 0), (8, 7)], mode))


def test_block_shuffles():
    for mode in ("DCR", "CRD"):
        assert_both_layouts("DepthToSpace", "block_shuffle", [2, 27, 4, 5], {"blocksize": 3, "mode": mode})
    assert_both_layouts("SpaceToDepth", "block_shuffle", [2, 5, 6, 8], {"blocksize": 2})


@pytest.mark.parametrize("order", [0, 1])
def test_pooling_with_indices(order):
    node = f"MaxPool<kernel_shape=[2, 3], pads=[1, 0, 0, 2], storage_order={order}>(x)"
    text = f"(float[2, 3, 5, 7] x) => (y, at) {{ y, at = {node} }}"
    assert_fuses(text, ["MaxPool"], ["pool"], plugins=[], oracle=run_onnxruntime, near_misses=False)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("Conv(x, W)", "has 3 channels, not 4"),
        ("MaxPool<kernel_shape=[9, 2]>(x)", "larger than the padded input"),
        ("AveragePool<kernel_shape=[2, 2], strides=[0, 1]>(x)", "strides"),
        ("DepthToSpace<blocksize=2>(x)", "divisible by"),
        ("InstanceNormalization(x, W, W)", "must have 3 elements, one per channel"),
    ],
)
def test_shape_mismatch_errors(node, cause):
    case = parse(
        f"(float[n, c, h, w] x, float[5, 4, 1, 2] W) => (y) {{ y = {node} }}", sizes=[{"c": 3, "h": 6, "w": 7}]
    )
    with pytest.raises(opweld.OpweldError, match=cause):
        Runner(case.model, []).run(case.requests[0])
