"""Operators that interpolate or scatter pixels, against ONNX Runtime."""

import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
from opweld.testing import Runner, assert_fuses, parse


def assert_matches_ort(kernel, text, **settings):
    assert_fuses(
        text, {}, [kernel], **{"plugins": [], "oracle": run_onnxruntime, "near_misses": False, "opset": 22} | settings
    )


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize(
    ("mode", "image", "grid"),
    [("linear", "4,5,7", "3,6,2,3"), ("nearest", "4,5,7", "3,6,2,3"), ("cubic", "5,7", "9,6,2")],
)
def test_grid_sample_of_volumes_and_in_cubic_mode(mode, image, grid, padding, aligned):
    node = f'GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligned}>(x, g)'
    assert_matches_ort("grid_sample", f"(float[2,c,{image}] x, float[2,{grid}] g) => (y) {{ y = {node} }}")


@pytest.mark.parametrize(("groups", "offset_groups"), [(1, 1), (2, 3), (6, 1), (1, 6)])
@pytest.mark.parametrize(("weights", "rest"), [("W", ""), ("w", ", B, mask")])
def test_deformable_convolution(groups, offset_groups, weights, rest):
    inputs = f"""float[n,6,23,14] x, float[12,{6 // groups},3,2] {weights}, float[n,{12 * offset_groups},11,13] at,
        float[12] B, float[n,{6 * offset_groups},11,13] mask"""
    attrs = f"group={groups}, offset_group={offset_groups}, strides=[2,1], dilations=[1,2], pads=[1,0,0,1]"
    assert_matches_ort(
        "deformable_convolution", f"({inputs}) => (y) {{ y = DeformConv<{attrs}>(x, {weights}, at{rest}) }}"
    )


@pytest.mark.parametrize("shape", ["", ", s"])
def test_max_unpool_restores_the_maxima(shape):
    window = "kernel_shape=[2,3], strides=[2,3]"
    nodes = f"s = Shape(x) p, at = MaxPool<{window}>(x) y = MaxUnpool<{window}>(p, at{shape})"
    assert_matches_ort("max_unpool", f"(float[n,3,{'7,10' if shape else '6,9'}] x) => (y) {{ {nodes} }}")


def test_unpooling_names_an_index_that_is_out_of_range():
    case = parse(
        "(float[1,1,2] x, int64[1,1,2] i) => (y) { y = MaxUnpool<kernel_shape=[2]>(x, i) }", values={"i": [[[0, 3]]]}
    )
    with pytest.raises(opweld.RunError, match="index 3 is out of range"):
        Runner(case.model, []).run(case.requests[0])


def test_overlap_add():
    node = "Col2Im<strides=[2,1], dilations=[1,2], pads=[1,0,0,1]>(x, size, block)"
    constants = "int64[2] size = {8,9}, int64[2] block = {3,2}"
    assert_matches_ort("overlap_add", f"(float[n,30,32] x) => (y) <{constants}> {{ y = {node} }}")


@pytest.mark.parametrize(
    ("inputs", "attrs"),
    [
        ("float[2,20,700] x, float[20,70,11] W", "strides=[5], pads=[3,3]"),  # several slabs
        ("float[2,19,t] x, float[19,1,12] W", "strides=[2], group=19"),
        ("float[1,34,t] x, float[34,1,64] W", "strides=[16]"),
        ("float[n,4,5,7] x, float[4,3,1,2] W", "strides=[3,4]"),  # gaps
    ],
)
def test_transposed_convolutions_of_vocoders(inputs, attrs):
    assert_matches_ort("transposed_convolution", f"({inputs}) => (y) {{ y = ConvTranspose<{attrs}>(x, W) }}")


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int32"])
@pytest.mark.parametrize("coordinates", ["half_pixel", "align_corners", "asymmetric"])
@pytest.mark.parametrize(
    ("shape", "sizes"), [("2,3,13,17", "2,3,29,11"), ("2,13,17,3", "2,9,23,3"), ("13,17", "20,17")]
)
def test_linear_resize_of_integers_is_exact(dtype, coordinates, shape, sizes):
    node = f'Resize<mode="linear", coordinate_transformation_mode="{coordinates}">(x, , , s)'
    text = f"({dtype}[{shape}] x) => (y) <int64[{shape.count(',') + 1}] s = {{{sizes}}}> {{ y = {node} }}"
    assert_matches_ort(
        "resize", text, opset=19, values={"x": lambda rng, size: rng.integers(-128, 128, size).astype(dtype)}
    )


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_antialiased_resize_of_uint8_is_within_one(mode):
    node = f'Resize<mode="{mode}", antialias=1>(x, , , s)'
    case = parse(f"(uint8[2,3,23,31] x) => (y) <int64[4] s = {{2,3,9,40}}> {{ y = {node} }}", opset=19)
    runner, (feeds,) = Runner(case.model, []), case.requests
    errors = np.abs(runner.run(feeds)[0].astype(int) - run_onnxruntime(case.model, feeds)[0])
    assert runner.report.steps[0].kernel == "resize"
    assert errors.max() <= 1
    assert errors.mean() < 0.01
