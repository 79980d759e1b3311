"""Data that exposes numerically unstable kernels. Each transform takes a generator and normally distributed `x`."""

import numpy as np


def insert_outlier_feature(rng, x):
    """Makes one column or channel far larger than the rest, like a timestamp among measurements."""
    axis = rng.choice([-1, min(1, x.ndim - 1)])
    np.moveaxis(x, axis, 0)[rng.integers(x.shape[axis])] = rng.choice([1.7e9, 3e4, -800])
    return x


def insert_outliers(rng, x):
    x.flat[rng.integers(0, x.size, 3)] *= rng.choice([1e3, 1e6, 1e12])
    return x


def make_one_hot(rng, x):
    return x == x.max(rng.choice([-1, min(1, x.ndim - 1)]), keepdims=True)


def make_peaked(_, x):
    """Probabilities, of which one in a row is nearly 1."""
    return np.exp(x + 25 * (x == x.max(-1, keepdims=True)) - 25 - x.max(-1, keepdims=True))


def make_sparse(rng, x):
    return x * (rng.random(x.shape) < rng.choice([0.03, 0.3, 0.85]))


def round_to_integers(rng, x):
    rounded = np.round(x / (abs(x).max() or 1) * rng.choice([2, 100, 10000]))
    return abs(rounded) if rng.random() < 0.5 else rounded


def make_constant_rows(rng, x):
    return np.where(rng.random((*x.shape[:-1], 1)) < 0.7, x[..., :1] * 3, x)


def insert_sentinels(rng, x):
    """Fills a patch with a sentinel for missing data."""
    starts = rng.integers(0, x.shape[-2:])
    patch = (slice(start, start + size // 3 + 1) for start, size in zip(starts, x.shape[-2:], strict=True))
    x[..., *patch] = rng.choice([-9999, 0, 65535, 1e20], p=[0.4, 0.3, 0.2, 0.1])
    return x


def scale_slices(rng, x):
    """Each slice along one axis has its own order of magnitude."""
    axis = rng.integers(x.ndim)
    return x * 10.0 ** rng.uniform(-6, 4, [size if index == axis else 1 for index, size in enumerate(x.shape)])


def clear_slices(rng, x):
    """Zeroes slices, so that a layer ignores those features."""
    axis = rng.integers(min(x.ndim, 2))
    np.moveaxis(x, axis, 0)[rng.random(x.shape[axis]) < 0.15] = 0
    return x


def add_offset(rng, x):
    return x + rng.choice([100, -3000])


def scale_down(_, x):
    return x * 1e-9


INPUT_TRANSFORMS = (
    insert_outlier_feature, insert_outliers, make_one_hot, make_peaked, make_sparse, round_to_integers,
    make_constant_rows, insert_sentinels, scale_slices, add_offset, scale_down
)  # fmt: skip
WEIGHT_TRANSFORMS = (
    insert_outliers,
    make_sparse,
    round_to_integers,
    scale_slices,
    clear_slices,
    clear_slices,
    scale_down,
)


def make_adversarial(rng, x, transforms):
    return transforms[rng.integers(len(transforms))](rng, x) if x.ndim and x.size else x
