import numpy as np
import pytest
from oracle import run_onnxruntime

import opweld
from opweld import testing

UNFUSED_SETTINGS = {"plugins": [], "oracle": run_onnxruntime, "near_misses": False, "opset": 20}


def make_uniform_sampler(low, high):
    return lambda rng, shape: rng.uniform(low, high, shape)


@pytest.mark.parametrize("centered", [0, 1])
@pytest.mark.parametrize("limits", ["unlimited, iou, min_score", "max_boxes, iou", "unlimited", ""])
def test_non_max_suppression(centered, limits):
    text = f"""(float[n,k,4] b, float[n,3,k] s) => (int64[] y)
        <int64[1] unlimited = {{9223372036854775807}}, int64[1] max_boxes = {{3}},
         float[1] iou = {{0.4}}, float[1] min_score = {{0.2}}>
        {{ y = NonMaxSuppression<center_point_box={centered}>({", ".join(filter(None, ["b, s", limits]))}) }}"""
    values = {"b": make_uniform_sampler(1, 9), "s": lambda rng, shape: rng.integers(0, 50, shape) / 50}
    testing.assert_fuses(
        text, {}, ["non_max_suppression"], values=values, sizes=[{"k": 1}, {"k": 400}], **UNFUSED_SETTINGS
    )


@pytest.mark.parametrize("mode", ["half_pixel", "output_half_pixel"])
@pytest.mark.parametrize("ratio", [0, 2])
def test_roi_align(mode, ratio):
    text = f"""(float[2,c,13,17] x, float[k,4] r, int64[k] i) => (float[] y) {{ y = RoiAlign<output_height=3,
        output_width=4, spatial_scale=0.5, sampling_ratio={ratio},
        coordinate_transformation_mode="{mode}">(x, r, i) }}"""

    def draw_regions(rng, shape):
        return np.sort(rng.uniform(-5, 40, (shape[0], 2, 2)), axis=1).reshape(shape)

    testing.assert_fuses(
        text, {}, ["roi_align"], values={"r": draw_regions}, sizes=[{"c": 1}, {"c": 35, "k": 40}], **UNFUSED_SETTINGS
    )


def test_roi_align_rejects_an_out_of_range_batch_index():
    case = testing.parse("(float[2,3,4,5] x, float[1,4] r, int64[1] i) => (float[] y) { y = RoiAlign(x, r, i) }")
    with pytest.raises(opweld.RunError, match=r"batch_indices must be in \[0, 2\); got 2"):
        testing.Runner(case.model).run(case.requests[0] | {"i": np.int64([2])})


@pytest.mark.parametrize("mode", ["linear", "nearest"])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("corners", [0, 1])
def test_grid_sample(mode, padding, corners):
    text = f"""(float[n,c,6,9] x, float[n,h,w,2] g) => (float[] y)
        {{ y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, g) }}"""
    testing.assert_fuses(text, {}, ["grid_sample"], values={"g": make_uniform_sampler(-3, 3)}, **UNFUSED_SETTINGS)


@pytest.mark.parametrize(("onesided", "window"), [(1, "W"), (0, "W"), (1, "")])
def test_stft(onesided, window):
    text = f"""(float[n,t,1] x, float[20] W) => (float[] y) <int64 step = {{7}}, int64 length = {{20}}>
        {{ y = STFT<onesided={onesided}>(x, step, {window}, length) }}"""
    testing.assert_fuses(text, {}, ["stft"], sizes=[{"t": 20}, {"t": 333}], **UNFUSED_SETTINGS)


def test_stft_of_a_signal_without_its_last_axis():
    text = """(float[B,63] x, float[20] Window) => (float[] y) <int64 step = {5}, int64 length = {20}>
        { s = STFT(x, step, Window, length) y = Abs(s) }"""
    testing.assert_fuses(text, ["STFT", "Abs"], ["stft", "float_map"], **UNFUSED_SETTINGS)


@pytest.mark.parametrize(
    "attrs", ["sampling_ratio=0", 'sampling_ratio=2, coordinate_transformation_mode="output_half_pixel"']
)
@pytest.mark.parametrize("shift", [0, -5])
def test_roi_align_max_mode(attrs, shift):
    text = f"""(float[2,7,11,13] x, float[5,4] r, int64[5] i) => (y)
        {{ y = RoiAlign<mode="max", output_height=3, output_width=4, {attrs}>(x, r, i) }}"""
    regions = [[1, 2, 9, 8], [-6, -4, 5, 20], [3, 3, 3.5, 3.2], [40, 40, 50, 50], [0, 0, 13, 11]]
    values = {"x": lambda rng, shape: rng.normal(shift, 1, shape), "r": regions, "i": [0, 1, 1, 0, 1]}
    testing.assert_fuses(text, {}, ["roi_align"], values=values, **UNFUSED_SETTINGS)


@pytest.mark.parametrize("dtype", ["float", "double", "int64", "int8"])
@pytest.mark.parametrize(("shape", "attrs"), [("n,3", "sorted=1"), ("n,3", "sorted=0"), ("n", "axis=-1")])
def test_unique(dtype, shape, attrs):
    text = f"({dtype}[{shape}] x) => (y, i, j, c) {{ y, i, j, c = Unique<{attrs}>(x) }}"
    values = {"x": lambda rng, size: rng.integers(-9, 9, size)}
    testing.assert_fuses(
        text, {}, ["unique"], values=values, sizes=[{"n": 1}, {"n": 41}], tolerance=0, **UNFUSED_SETTINGS
    )


def test_unique_merges_zeros_and_nans_and_declines_slices():
    runner = testing.Runner(testing.parse("(float[n] x) => (y, i, j, c) { y, i, j, c = Unique(x) }").model, [])
    for x in np.float32([np.nan, 0, -np.inf, -0.0, -np.nan, np.inf]), np.float32([]):
        for actual, expected in zip(runner.run({"x": x}), np.unique(x, True, True, True), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)
    testing.assert_declines(
        "(int64[5,3] x) => (y) { y = Unique<axis=0>(x) }", "axis requires an input of rank 1", "unique", plugins=[]
    )
