"""Normalizations in float64: onnx.reference amplifies the rounding error of a constant row's mean."""

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun


def _normalize_axes(x: Any, axes: range, epsilon: float) -> tuple[Any, Any, Any]:
    """The normalized x, its mean and its inverse standard deviation."""
    mean = x.mean(tuple(axes), float, keepdims=True)
    centered = x - mean
    centered -= centered.mean(tuple(axes), keepdims=True)
    inverse_std = 1 / np.sqrt(np.square(centered).mean(tuple(axes), keepdims=True) + epsilon)
    return centered * inverse_std, mean, inverse_std


class LayerNormalization(OpRun):
    op_domain = ""

    def _run(self, x: Any, scale: Any, bias: Any = None, **attrs: Any) -> tuple[Any, ...]:
        normalized, *statistics = _normalize_axes(x, range(range(x.ndim)[attrs["axis"]], x.ndim), attrs["epsilon"])
        y = normalized * scale + (0 if bias is None else bias)
        return (y.astype(x.dtype), *(item.astype(np.float32) for item in statistics))[: len(self.output)]


class InstanceNormalization(OpRun):
    op_domain = ""

    def _run(self, x: Any, scale: Any, bias: Any, **attrs: Any) -> tuple[Any, ...]:
        batch, channels, *sizes = x.shape
        groups = x.reshape(batch, attrs.get("num_groups", channels), -1 if x.size else 0)
        per_channel = channels, *[1] * len(sizes)
        normalized = _normalize_axes(groups, range(2, 3), attrs["epsilon"])[0].reshape(x.shape)
        return ((normalized * scale.reshape(per_channel) + bias.reshape(per_channel)).astype(x.dtype),)


class GroupNormalization(InstanceNormalization):
    pass


class MeanVarianceNormalization(OpRun):
    op_domain = ""

    def _run(self, x: Any, **attrs: Any) -> tuple[Any, ...]:
        axes = tuple(attrs["axes"])
        centered = x - x.mean(axes, float, keepdims=True)
        return ((centered / (centered.std(axes, keepdims=True) + attrs.get("epsilon", 1e-9))).astype(x.dtype),)
