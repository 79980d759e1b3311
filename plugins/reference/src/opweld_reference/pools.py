"""MaxPool, AveragePool and LpPool: onnx.reference pads them incorrectly in some cases."""

import math
from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun


class _Windows:
    """Indexes an input so that the result has the axes: batch, channel, *outputs, tap."""

    def __init__(self, shape: tuple[int, ...], attrs: dict[str, Any]) -> None:
        self.sizes, rank = shape[2:], len(shape) - 2
        strides, dilations = (attrs[name] or [1] * rank for name in ("strides", "dilations"))
        pads = attrs["pads"] if attrs["pads"] and attrs["auto_pad"] in ("NOTSET", "") else [0] * 2 * rank
        self.dilated = max(dilations) > 1
        indices, in_padded_bounds = [], []
        axes = zip(self.sizes, attrs["kernel_shape"], strides, dilations, pads[:rank], pads[rank:], strict=True)
        for axis, (size, taps, stride, dilation, *padding) in enumerate(axes):
            if min(taps, stride, dilation) < 1:
                raise ValueError(f"kernel size, stride and dilation must be positive; got {taps}, {stride}, {dilation}")
            count, before, after = _compute_geometry(size, (taps - 1) * dilation + 1, stride, padding, attrs)
            axis_indices = np.arange(count)[:, None] * stride + np.arange(taps) * dilation - before
            indices.append(
                np.expand_dims(axis_indices, tuple(other for other in range(2 * rank) if other % rank != axis))
            )
            in_padded_bounds.append(indices[-1] < size + after)
        self.indices, self.padded = self._stack_axes(indices), self._stack_axes(in_padded_bounds).all(axis=0)
        self.in_bounds = ((self.indices.T >= 0) & (self.indices.T < self.sizes)).T.all(axis=0)

    def get_flat_indices(self, order: Any = "C") -> Any:
        return np.ravel_multi_index(tuple(self.indices), self.sizes, "clip", order)

    def gather_taps(self, x: Any, padding: Any) -> Any:
        return np.where(
            self.in_bounds, x.reshape(*x.shape[:2], math.prod(self.sizes))[..., self.get_flat_indices()], padding
        )

    @staticmethod
    def _stack_axes(arrays: list[Any]) -> Any:
        stack, rank = np.stack(np.broadcast_arrays(*arrays)), len(arrays)
        return stack.reshape(*stack.shape[: 1 + rank], math.prod(stack.shape[1 + rank :]))


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """The padding before and after an axis. A negative one extends the end."""
    before = max(total // 2 if auto_pad == "SAME_UPPER" else total - total // 2, 0)
    return before, total - before


def _compute_geometry(
    size: int, span: int, stride: int, padding: list[int], attrs: dict[str, Any]
) -> tuple[int, int, int]:
    """The number of windows along an axis, and the padding before and after it."""
    if attrs["auto_pad"].startswith("SAME"):
        count = -(-size // stride)
        return count, *split_padding(max((count - 1) * stride + span - size, 0), attrs["auto_pad"])
    before, after = padding
    max_start = size + before + after - span
    count = (-(-max_start // stride) if attrs["ceil_mode"] or max_start < 0 else max_start // stride) + 1
    if count < 0:
        raise ValueError(f"the window is larger than the padded input: {span} > {size + before + after}")
    if not attrs["ceil_mode"]:
        return count, before, after - min(max_start, 0)
    return count - (count > 0 and (count - 1) * stride >= size + before), before, after  # no window starts in padding


class MaxPool(OpRun):
    op_domain = ""

    def _run(self, x: Any, **attrs: Any) -> tuple[Any, ...]:
        windows = _Windows(x.shape, attrs)
        taps = windows.gather_taps(x.astype(float), -np.inf)
        maxima = taps.max(axis=-1, keepdims=True)
        argmax = ((taps == maxima) & windows.in_bounds).argmax(axis=-1, keepdims=True)
        indices = np.take_along_axis(windows.get_flat_indices("CF"[attrs["storage_order"]])[None, None], argmax, -1)
        planes = np.arange(x.shape[0] * x.shape[1]).reshape(x.shape[:2] + (1,) * len(windows.sizes))
        return (maxima[..., 0].astype(x.dtype), planes * math.prod(windows.sizes) + indices[..., 0])[: len(self.output)]


class AveragePool(OpRun):
    op_domain = ""

    def _run(self, x: Any, **attrs: Any) -> tuple[Any, ...]:
        windows = _Windows(x.shape, attrs)
        # With ceil_mode, ONNX's tests count taps beyond the padding. PyTorch, which has no dilation here, does not.
        counted = windows.padded | windows.dilated if attrs["count_include_pad"] else windows.in_bounds
        return (
            (windows.gather_taps(x.astype(float), 0).sum(axis=-1) / np.maximum(counted.sum(axis=-1), 1)).astype(
                x.dtype
            ),
        )


class LpPool(OpRun):
    op_domain = ""

    def _run(self, x: Any, **attrs: Any) -> tuple[Any, ...]:
        return (
            np.linalg.norm(_Windows(x.shape, attrs).gather_taps(x.astype(float), 0), attrs["p"], -1).astype(x.dtype),
        )


class GlobalLpPool(OpRun):
    op_domain = ""

    def _run(self, x: Any, **attrs: Any) -> tuple[Any, ...]:
        sums = (np.abs(x.astype(float)) ** attrs["p"]).sum(tuple(range(2, x.ndim)), keepdims=True)
        return ((sums ** (1 / attrs["p"])).astype(x.dtype),)
