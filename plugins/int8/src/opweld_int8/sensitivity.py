"""What a layer's constants show about its int8 error, without calibration.

The rotation spreads quantization noise evenly over a block of input channels, so the error of an output is proportional
to norm(x) * norm(weights). It is large relative to the output where a few channels dominate either norm.
"""

from collections.abc import Sequence

import numpy as np

from opweld import Array, Value, release_pages, require

# By operator, the index of the scale. The bias follows it.
NORM_SCALE_INDICES = {"LayerNormalization": 1, "RMSNormalization": 1, "AddNorm": 1, "EmbedNorm": 0}
ROW_MOVEMENT_OPS = ("Reshape", "Squeeze", "Unsqueeze", "Slice", "Gather", "MoveRows")
MAGNITUDE_EXPONENT = 1.5  # above 1, since the amplified channels tend to be large before the scale too
MIN_BALANCE = 1 / 16
MAX_IMBALANCE = 2
MAX_AMPLIFICATION = 4


def compute_channel_norms(matrices: Sequence[Array], axis: int) -> Array:
    """The L2 norm of the weights of each input channel, which is at `axis`. Declines unless all are finite."""
    squares = np.zeros(matrices[0].shape[axis])
    for matrix in matrices:
        squares += np.einsum(matrix, range(matrix.ndim), matrix, range(matrix.ndim), [axis])
        release_pages(matrix)
    require(np.isfinite(squares).all(), f"expected finite weights; got a sum of squares of {squares.max()}")
    return np.sqrt(squares)


def _divide_by_median(values: Array) -> Array:
    """Zeros, such as those of pruned channels, do not count towards the median."""
    positive = np.sort(values[values > 0])  # np.median would import numpy.ma, which slows a cold start
    return values / positive[len(positive) // 2] if len(positive) else values


def estimate_input_magnitudes(x: Value, channel_count: int) -> Array | None:
    """The magnitude of each element of the last axis, if `x` comes from a normalization with constant parameters."""
    while (source := x.made_by(*ROW_MOVEMENT_OPS)) and (source.input(0).shape or ())[-1:] == (channel_count,):
        x = source.input(0)
    norm = x.made_by(*NORM_SCALE_INDICES)
    if norm is None or x is not norm.outputs[0]:
        return None
    first = NORM_SCALE_INDICES[norm.op]
    parameters = [value.constant for value in map(norm.optional, (first, first + 1)) if value]
    arrays = [array for array in parameters if array is not None and array.shape == (channel_count,)]
    return np.hypot.reduce(arrays, initial=0) if arrays and np.isfinite(arrays).all() else None


def compute_balance(channel_norms: Array, input_magnitudes: Array | None) -> Array:
    """A factor for each channel of x, by which the weights are divided.

    It attenuates the channels that are likely to be outliers: those with small weights, and those that a normalization
    amplifies. The opposite signs are unreliable, since a normalization often has small scales at its outliers.
    """
    balance = np.sqrt(np.minimum(_divide_by_median(channel_norms), 1))
    if input_magnitudes is not None:
        balance /= np.maximum(_divide_by_median(input_magnitudes), 1) ** MAGNITUDE_EXPONENT
    return np.maximum(balance, MIN_BALANCE).astype(np.float32)


def compute_imbalance(channel_norms: Array, balance: Array) -> float:
    """The factor by which the channels with large weights raise the quantization error of the median channel."""
    return float(np.sqrt(np.mean(_divide_by_median(channel_norms / balance) ** 2)))


def compute_amplification(input_magnitudes: Array | None) -> float:
    """The factor by which a normalization amplifies one channel over the median. Its outliers vary by token."""
    return 1.0 if input_magnitudes is None else float(_divide_by_median(input_magnitudes).max())
