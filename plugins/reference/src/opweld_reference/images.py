"""Image operators that onnx.reference lacks, or computes incorrectly for groups or integers."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun
from onnx.reference.ops import op_resize

from opweld_reference.pools import split_padding


class ConvTranspose(OpRun):
    op_domain = ""

    def _run(self, x: Any, w: Any, bias: Any = None, **attrs: Any) -> tuple[Any, ...]:
        (batch, channels, *sizes), kernel_shape, groups, rank = x.shape, w.shape[2:], attrs["group"], x.ndim - 2
        strides, dilations = (np.array(attrs[name] or [1] * rank) for name in ("strides", "dilations"))
        if min(*strides, *dilations, *sizes, groups) < 1:
            raise ValueError(f"strides {strides}, dilations {dilations}, sizes {sizes} and group {groups} must be > 0")
        if channels != len(w):
            raise ValueError(f"X must have {len(w)} channels to match W; got {channels}")
        strided_sizes = (np.array(sizes) - 1) * strides + 1
        full_sizes = strided_sizes + (np.array(kernel_shape) - 1) * dilations + (attrs["output_padding"] or 0)
        pads_begin, pads_end = np.reshape((attrs["auto_pad"] != "VALID" and attrs["pads"]) or [0] * 2 * rank, (2, rank))
        if attrs["output_shape"] or attrs["auto_pad"].startswith("SAME"):
            target_sizes = (
                attrs["output_shape"][-rank:] if attrs["output_shape"] else np.minimum(sizes * strides, full_sizes)
            )
            pads_begin, pads_end = np.transpose(
                [split_padding(total, attrs["auto_pad"]) for total in full_sizes - target_sizes]
            )
        y = np.zeros((batch, groups * w.shape[1], *(full_sizes - np.minimum(pads_end, 0))))
        inputs = x.astype(float).reshape(batch, groups, channels // groups, np.prod(sizes))
        for tap in np.ndindex(kernel_shape):
            weights = w[:, :, *tap].astype(float).reshape(groups, channels // groups, w.shape[1]).swapaxes(1, 2)
            starts = np.multiply(tap, dilations)
            y[:, :, *map(slice, starts, starts + strided_sizes, strides, strict=False)] += (weights @ inputs).reshape(
                *y.shape[:2], *sizes
            )
        y = y[:, :, *map(slice, pads_begin, full_sizes - pads_end, strict=False)]
        return ((y if bias is None else y + bias.reshape(-1, *[1] * rank)).astype(x.dtype),)


class GridSample(OpRun):
    """Pads each tap of a cubic window, as PyTorch does, and has no loop over the points."""

    op_domain = ""

    def _run(self, x: Any, grid: Any, **attrs: Any) -> tuple[Any, ...]:
        if grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2 or len(grid) != len(x):
            raise ValueError(f"grid must have rank {x.ndim} and shape [{len(x)}, ..., {x.ndim - 2}]; got {grid.shape}")
        pixels, batch_indices = np.moveaxis(x, 1, -1), np.arange(len(x)).reshape(-1, *[1] * (x.ndim - 2))
        axes = [_iter_taps(grid[..., -1 - axis], size, attrs) for axis, size in enumerate(x.shape[2:])]
        y = np.zeros((*grid.shape[:-1], x.shape[1]))
        for taps in itertools.product(*axes) if x.size else ():
            indices, weights, in_bounds = zip(*taps, strict=True)
            term = pixels[batch_indices, *indices] * np.prod(weights, axis=0)[..., None]
            y += np.where(np.all(in_bounds, axis=0)[..., None], term, 0)
        return (np.moveaxis(y, -1, 1).astype(x.dtype),)


def _iter_taps(points: Any, size: int, attrs: dict[str, Any]) -> Iterator[tuple[Any, Any, Any]]:
    """For each tap along an axis: the pixel indices, the weights, and the in-bounds mask."""
    aligned, padding, mode = attrs["align_corners"], attrs["padding_mode"], attrs["mode"]
    centers = (points + 1) / 2 * (size - 1) if aligned else ((points + 1) * size - 1) / 2
    low, span = (0, size - 1) if aligned else (-0.5, size)
    for offset in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]:
        indices = np.rint(centers) if mode == "nearest" else np.floor(centers) + offset
        distance = np.abs(indices - centers).astype(float) * (mode != "nearest")
        cubic = np.where(
            distance <= 1, (1.25 * distance - 2.25) * distance**2 + 1, -0.75 * (distance - 1) * (distance - 2) ** 2
        )
        if padding == "reflection" and span:
            indices = low + span - np.abs((indices - low) % (2 * span) - span)
        clamped = np.clip(np.nan_to_num(indices), 0, size - 1)
        yield (
            clamped.astype(int),
            cubic if mode == "cubic" else 1 - distance,
            (clamped == indices) | (padding != "zeros"),
        )


class MaxRoiPool(OpRun):
    op_domain = ""

    def _run(self, x: Any, regions: Any, **attrs: Any) -> tuple[Any, ...]:
        bins = attrs["pooled_shape"]
        y = np.zeros((len(regions), x.shape[1], *bins), x.dtype)
        scaled = regions[:, 1:] * np.float32(attrs["spatial_scale"])
        corners = np.trunc(scaled + np.copysign(0.5, scaled)).astype(int)
        for result, batch_index, (left, top, right, bottom) in zip(y, regions[:, 0].astype(int), corners, strict=True):
            rows, columns = _split_bins(top, bottom, bins[0]), _split_bins(left, right, bins[1])
            for row, column in np.ndindex(*bins):
                if (pixels := x[batch_index, :, rows[row], columns[column]]).size:
                    result[:, row, column] = pixels.max(axis=(1, 2))
        return (y,)


def _split_bins(first: int, last: int, count: int) -> list[slice]:
    edges = np.arange(count + 1, dtype=np.float32) * (np.float32(max(last - first + 1, 1)) / np.float32(count))
    starts, ends = (np.maximum(part.astype(int) + first, 0) for part in (np.floor(edges), np.ceil(edges[1:])))
    return [*map(slice, starts, ends, strict=False)]


class Resize(op_resize.Resize):
    """Linear interpolation truncates integers, as in ONNX Runtime, unless it antialiases."""

    op_domain = ""

    def _run(self, x: Any, *rest: Any, **attrs: Any) -> Any:  # type: ignore[override]
        if x.dtype.kind not in "iu" or attrs["mode"] != "linear" or attrs["antialias"]:
            return super()._run(x, *rest, **attrs)
        (exact,) = self._run(x.astype(float), *rest, **attrs)
        return (exact.round(6).astype(x.dtype),)
