"""STFT on NumPy's FFT, for signals of rank 2 too."""

from typing import Any

import numpy as np
from onnx.reference.op_run import OpRun


class STFT(OpRun):
    op_domain = ""

    def _run(self, x: Any, step: Any, window: Any = None, length: Any = None, **attrs: Any) -> tuple[Any, ...]:
        signal = np.atleast_3d(x.astype(float))
        signal = signal[..., 0] + 1j * signal[..., 1] if signal.shape[2] == 2 else signal.squeeze(2)
        if length is None:
            length = x.shape[1] if window is None else window.size
        if step <= 0:
            raise ValueError(f"frame_step must be positive; got {step}")
        frames = np.lib.stride_tricks.sliding_window_view(signal, int(length), axis=1)[:, :: int(step)]
        transform = np.fft.rfft if attrs["onesided"] and signal.dtype == float else np.fft.fft
        spectrum = transform(frames if window is None else frames * window.astype(float))
        # PyTorch's exported atan2 returns -pi for a negative real bin; a tiny imaginary part restores torch's +pi.
        spectrum.imag = np.where(spectrum.imag == 0, spectrum.real * -np.finfo(float).eps, spectrum.imag)
        spectrum = spectrum[..., : length // 2 + 1] if attrs["onesided"] else spectrum
        return (np.stack([spectrum.real, spectrum.imag], -1).astype(x.dtype),)
