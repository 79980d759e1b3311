"""Convolutions, pooling and Resize."""

import functools
import math

import numpy as np

from random_graphs.reference.elementwise import align_to_axis, quantize_linear
from random_graphs.reference.layers import reduce_max, reduce_mean
from random_graphs.reference.rounding import SUM_ERROR


def _extract_windows(
    x, fill, kernel_shape, strides=None, pads=None, dilations=None, auto_pad="", ceil_mode=0, ceil_fill=None
):
    """Returns [taps, batch, channels, *sizes]. `ceil_fill` fills what `ceil_mode` reads past the padding."""
    spatial_rank = len(kernel_shape)
    strides, dilations, pads = (
        strides or [1] * spatial_rank,
        dilations or [1] * spatial_rank,
        pads or [0] * 2 * spatial_rank,
    )
    padding, extra, sizes = [(0, 0)] * 2, [(0, 0)] * 2, []
    for axis, (size, kernel_size, stride, dilation) in enumerate(
        zip(x.shape[2:], kernel_shape, strides, dilations, strict=True)
    ):
        extent, before, after = (kernel_size - 1) * dilation + 1, pads[axis], pads[axis + spatial_rank]
        if auto_pad:
            total = max((-(-size // stride) - 1) * stride + extent - size, 0)
            before = (total + (auto_pad == "SAME_LOWER")) // 2
            after = total - before
        slack = before + size + after - extent
        if slack < 0:
            raise ValueError(f"window extent {extent} exceeds padded size {before + size + after}")
        steps = slack // stride + bool(ceil_mode and slack % stride and (slack // stride + 1) * stride < size + before)
        padding.append((before, after))
        extra.append((0, max(steps * stride - slack, 0)))
        sizes.append(steps + 1)
    x = _pad_array(_pad_array(x, padding, fill), extra, fill if ceil_fill is None else ceil_fill)
    return np.stack([x[_make_tap_index(tap, dilations, strides, sizes)] for tap in np.ndindex(*kernel_shape)])


def _pad_array(x, pairs, fill):
    result = np.full([size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)], fill, np.float64)
    result[tuple(slice(pair[0], pair[0] + size) for size, pair in zip(x.shape, pairs, strict=True))] = x
    return result


def _make_tap_index(tap, dilations, strides, sizes):
    items = zip(tap, dilations, strides, sizes, strict=True)
    return ..., *(
        slice(offset * dilation, offset * dilation + (size - 1) * stride + 1, stride)
        for offset, dilation, stride, size in items
    )


def _compute_conv(x, w, group=1, **attrs):
    if x.shape[1] != w.shape[1] * group:
        raise ValueError(f"expected {w.shape[1] * group} input channels; got {x.shape[1]}")
    taps = np.moveaxis(_extract_windows(x, 0, **{"kernel_shape": w.shape[2:]} | attrs), 0, 2)
    sizes, depth = taps.shape[3:], math.prod(w.shape[1:])
    y = w.reshape(group, len(w) // group, depth) @ taps.reshape(len(x), group, depth, math.prod(sizes))
    return y.reshape(len(x), len(w), *sizes)


def _compute_conv_transpose(x, w, group, strides, pads, output_padding):
    spatial_rank, sizes, channels = x.ndim - 2, x.shape[2:], w.shape[1] * group
    full = [(n - 1) * s + k + extra for n, s, k, extra in zip(sizes, strides, w.shape[2:], output_padding, strict=True)]
    filters = w.reshape(group, len(w) // group, math.prod(w.shape[1:])).swapaxes(1, 2)
    taps = filters @ x.reshape(len(x), group, len(w) // group, math.prod(sizes))
    taps, y = taps.reshape(len(x), channels, *w.shape[2:], *sizes), np.zeros((len(x), channels, *full))
    for tap in np.ndindex(*w.shape[2:]):
        y[_make_tap_index(tap, [1] * spatial_rank, strides, sizes)] += taps[:, :, *tap]
    return y[..., *(slice(pads[axis], full[axis] - pads[axis + spatial_rank]) for axis in range(spatial_rank))]


def _make_conv_operator(convolve):
    def run_conv(r, x, w, bias=None, **attrs):
        r.mark_undefined("padding is multiplied by a non-finite weight", not np.isfinite(w).all())
        r.has_exact_sums = r.has_exact_sums and (bias is None or (bias == np.round(bias)).all())
        y = r.compute_convolution(functools.partial(convolve, **attrs), x, w)
        if bias is None:
            return y
        bias = align_to_axis(bias, 1, y.ndim)  # a term of the sum, which a kernel may add first
        return r.add_error(y + bias, lambda: SUM_ERROR * abs(bias) * r.has_error)

    return run_conv


def _compute_integer_conv(_, x, w, x_zero, w_zero, **attrs):
    centered = x.astype(np.float64) - x_zero, w.astype(np.float64) - align_to_axis(w_zero, 0, w.ndim)
    return _compute_conv(*centered, **attrs).astype(np.int32)


def _compute_quantized_conv(r, x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias=None, **attrs):
    sums = _compute_integer_conv(r, x, w, x_zero, w_zero, **attrs) + (
        0 if bias is None else align_to_axis(bias, 1, x.ndim)
    )
    return quantize_linear(r, sums * x_scale * align_to_axis(w_scale, 1, x.ndim), scale, zero)


def _compute_average_pool(r, x, count_include_pad, **attrs):
    counts = _extract_windows(np.ones((1, 1, *x.shape[2:])), count_include_pad, ceil_fill=0, **attrs).sum(0)
    r.mark_undefined("a mean has no elements", not counts.all())
    return r.add_function_error(r.compute_sum(_extract_windows(x, 0, **attrs), 0)[0] / counts)


def _compute_max_pool(r, x, **attrs):
    r.mark_undefined(
        "a window holds only padding", not _extract_windows(np.ones((1, 1, *x.shape[2:])), 0, **attrs).any(0).all()
    )
    return reduce_max(r, _extract_windows(x, -np.inf, **attrs), 0)[0]


def _compute_resize(r, x, _, scales, mode, coordinate_transformation_mode, nearest_mode=""):
    r.mark_undefined("a weight of 0 multiplies NaN or infinity", mode == "linear" and not np.isfinite(x).all())
    for axis, scale in enumerate(scales):
        size, coordinates = x.shape[axis], np.arange(int(x.shape[axis] * scale))
        if scale == 1:
            continue
        is_shifted = coordinate_transformation_mode == "half_pixel" or len(coordinates) > 1
        is_shifted &= coordinate_transformation_mode != "asymmetric"
        coordinates = np.clip((coordinates + 0.5) / scale - 0.5 if is_shifted else coordinates / scale, 0, size - 1)
        if mode == "nearest":
            x = x.take((np.floor(coordinates) if nearest_mode else np.ceil(coordinates - 0.5)).astype(int), axis)
        else:
            low, high = (x.take(np.minimum(coordinates.astype(int) + step, size - 1), axis) for step in (0, 1))
            fraction = align_to_axis(coordinates % 1, axis, x.ndim)
            x = r.add_error(low * (1 - fraction) + high * fraction, lambda a=low, b=high: SUM_ERROR * (abs(a) + abs(b)))
    return x


def _compute_depth_to_space(_, x, blocksize, mode):
    (batch, depth, height, width), block = x.shape, (blocksize, blocksize)
    channels = depth // blocksize**2
    if mode == "CRD":
        blocks = x.reshape(batch, channels, *block, height, width).transpose(0, 1, 4, 2, 5, 3)
    else:
        blocks = x.reshape(batch, *block, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)


OPERATORS = {
    "AveragePool": _compute_average_pool,
    "Conv": _make_conv_operator(_compute_conv),
    "ConvInteger": _compute_integer_conv,
    "ConvTranspose": _make_conv_operator(_compute_conv_transpose),
    "DepthToSpace": _compute_depth_to_space,
    "GlobalAveragePool": lambda r, x: reduce_mean(r, x, tuple(range(2, x.ndim))),
    "GlobalMaxPool": lambda r, x: reduce_max(r, x, tuple(range(2, x.ndim))),
    "MaxPool": _compute_max_pool,
    "QLinearConv": _compute_quantized_conv,
    "Resize": _compute_resize,
}
