"""STFT, as one matmul of all frames with the windowed Fourier basis."""

import numpy as np

from opweld import Node, Recipe, kernel, require
from opweld_native import packed

MAX_FRAME_LENGTH = 2048  # the basis grows with the square of the length
PHASE_EPSILON = 1e-12


@kernel("STFT", dtypes=["float32"])
def stft(node: Node) -> Recipe:
    shape = node.input(0).known_shape()
    require(
        len(shape) >= 2 and shape[2:] in ((), (1,)),
        f"the signal must be real: [batch, samples] or [batch, samples, 1]; got {shape}",
    )
    window = node.input(2).known_constant("the window") if node.optional(2) else None
    length = node.input(3).scalar if node.optional(3) else None if window is None else window.size
    require(
        length is not None and 0 < length <= MAX_FRAME_LENGTH,
        f"frame_length must be a constant from 1 to {MAX_FRAME_LENGTH}; got {length}",
    )
    length = int(length or 0)
    if window is not None:
        require(window.shape == (length,), f"window must have shape {(length,)}; got {window.shape}")
    bins = length // 2 + 1 if node.attrs["onesided"] else length
    twiddles = np.exp(-2j * np.pi * np.arange(length) / length).astype(np.complex64)
    basis = twiddles[np.outer(np.arange(length), np.arange(bins)) % length]
    # PyTorch's exported atan2 returns -pi for a negative real bin; a tiny imaginary part restores torch's +pi.
    is_real_bin = 2 * np.arange(bins) % length == 0
    basis.imag[:, is_real_bin] = -PHASE_EPSILON * basis.real[:, is_real_bin]
    weights = (basis if window is None else basis * window[:, None]).view(np.float32)
    return packed.frames_times(node.input(0), node.input(1), weights)


KERNELS = [stft]
