"""Data movement operators for which onnx.reference rejects or misinterprets exported models."""

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun

INT_MAX_VALUES = (2**31 - 1, 2**63 - 1)


class Slice(OpRun):
    """With a negative step, `start` is clamped to the axis, and an `end` of INT_MAX includes element 0."""

    op_domain = ""

    def _run(self, x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> tuple[Any, ...]:
        axes = np.arange(starts.size) if axes is None else axes
        steps = np.ones_like(starts) if steps is None else steps
        index = [slice(None)] * x.ndim
        for axis, start, end, step in zip(
            *(item.ravel().tolist() for item in (axes, starts, ends, steps)), strict=True
        ):
            backwards = slice(max(start, -x.shape[axis]), None if end in INT_MAX_VALUES else end, step)
            index[axis] = backwards if step < 0 else slice(start, end, step)
        return (x[tuple(index)],)


class Concat(OpRun):
    """An input that is empty along the axis may have any other sizes."""

    op_domain = ""

    def _run(self, *parts: Any, axis: int) -> tuple[Any, ...]:
        return (np.concatenate([part for part in parts if part.shape[axis]] or parts[:1], axis),)


class Unique(OpRun):
    """Before onnx 1.24, unsorted results were in the wrong order or along the wrong axis."""

    op_domain = ""

    def _run(self, x: Any, **attrs: Any) -> tuple[Any, ...]:
        axis = attrs["axis"]
        _, first, inverse, counts = np.unique(x, return_index=True, return_inverse=True, return_counts=True, axis=axis)
        order = np.arange(len(first)) if attrs["sorted"] else np.argsort(first)
        results = x.take(first[order], axis), first[order], np.argsort(order)[inverse.ravel()], counts[order]
        return results[: len(self.output)]


class MaxUnpool(OpRun):
    """The indices are flat offsets into `output_shape`; before onnx 1.24, into the inferred shape."""

    op_domain = ""

    def _run(self, x: Any, indices: Any, shape: Any = None, **attrs: Any) -> tuple[Any, ...]:
        if shape is None:
            pads = np.reshape(attrs["pads"] or [0, 0], (2, -1)).sum(axis=0)
            sizes = (np.array(x.shape[2:]) - 1) * (attrs["strides"] or 1) + attrs["kernel_shape"] - pads
            shape = (*x.shape[:2], *sizes)
        if indices.shape != x.shape:
            raise ValueError(f"indices must have shape {list(x.shape)}; got {list(indices.shape)}")
        if (indices < 0).any():
            raise ValueError(f"indices must not be negative; got {indices.min()}")
        result = np.zeros(tuple(shape), x.dtype)
        result.put(indices, x)
        return (result,)
