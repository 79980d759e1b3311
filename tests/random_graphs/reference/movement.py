"""Operators that move elements, or read shapes."""

import math

import numpy as np


def _compute_reshape(_, x, target, allowzero=0):
    return x.reshape([x.shape[axis] if size == 0 and not allowzero else size for axis, size in enumerate(target)])


def _compute_slice(_, x, starts, ends, axes, steps=(1,)):
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


def _compute_pad(_, x, pads, value=None, mode="constant"):
    pairs = pads.reshape(2, -1).T
    if mode == "reflect" and (pairs >= np.array(x.shape)[:, None])[pairs > 0].any():
        raise ValueError(f"reflect pads {pads} must be smaller than shape {x.shape}")
    x = np.pad(x, np.maximum(pairs, 0), mode, **({"constant_values": value or 0} if mode == "constant" else {}))
    crops = list(zip(np.maximum(-pairs, 0), x.shape, strict=True))
    if any(first + last > size for (first, last), size in crops):
        raise ValueError(f"negative pads {pads} exceed shape {x.shape}")
    return x[tuple(slice(first, size - last) for (first, last), size in crops)]


def _compute_split(_, x, split, axis):
    return np.split(x, np.cumsum(split)[:-1], axis)


OPERATORS = {
    "Concat": lambda _, *parts, axis: np.concatenate(parts, axis),
    "Constant": lambda _, value: value,
    "Expand": lambda _, x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Flatten": lambda _, x, axis: x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])),
    "Gather": lambda _, x, indices, axis=0: x.take(indices, axis),
    "Pad": _compute_pad,
    "Range": lambda _, start, end, step: np.arange(start, end, step),
    "Reshape": _compute_reshape,
    "Shape": lambda _, x: np.array(x.shape, np.int64),
    "Size": lambda _, x: np.array(x.size),
    "Slice": _compute_slice,
    "Split": _compute_split,
    "Squeeze": lambda _, x, axes: x.squeeze(tuple(axes)),
    "Transpose": lambda _, x, perm=None: x.transpose(perm),
    "Trilu": lambda _, x, k=0, upper=1: (np.triu if upper else np.tril)(x, int(k)),
    "Unsqueeze": lambda _, x, axes: np.expand_dims(x, tuple(axes)),
}
