"""DFT(x) of a short, constant length  ->  x @ basis

Real and imaginary parts are interleaved, so one real matmul computes the whole transform.
"""

import numpy as np

from opweld import Array, Builder, Decline, Node, Value, require, rule

MIN_LENGTH = 16  # below this, ONNX's conformance tests require the exact rounding of NumPy's FFT
MAX_LENGTH = 2048  # the basis grows with the square of the length


def _make_basis(size: int, components: int, length: int, inverse: bool, onesided: bool) -> Array:
    """[size, components, bins, output components]: the transform of each unit impulse."""
    impulses = np.eye(size)[:, None] * np.array([1, 1j])[:components, None]
    if inverse and onesided:
        return np.fft.irfft(impulses, length)[..., None]
    spectra = np.fft.ifft(impulses, length) if inverse else np.fft.fft(impulses, length)
    spectra = spectra[..., : length // 2 + 1] if onesided else spectra
    return np.stack([spectra.real, spectra.imag], -1)


@rule(lambda op, x, length, axis: op.DFT(x, length, axis))
def _as_product(op: Builder, node: Node, x: Value, length: Value | None, axis: Value | None) -> Value:
    require(x.dtype == "float32", f"the input must be float32; got {x.dtype}")
    shape, inverse, onesided = x.known_shape(), bool(node.attrs["inverse"]), bool(node.attrs["onesided"])
    last_axis = len(shape) - 1
    signal_axis = int(axis.known_constant("the axis").item()) if axis else -2
    require(
        -last_axis - 1 <= signal_axis < last_axis and signal_axis != -1,
        f"axis must be in [{-last_axis - 1}, {last_axis}) and not -1; got {signal_axis}",
    )
    signal_axis %= len(shape)
    size, components = shape[signal_axis], shape[last_axis]
    if not isinstance(size, int) or not isinstance(components, int):
        raise Decline(f"the signal's length is not constant: the input has shape {shape}")
    expected = (1 + inverse,) if onesided else (1, 2)
    require(components in expected, f"the last dimension must be one of {expected}; got {components}")
    dft_length = (
        int(length.known_constant("the length").item()) if length else 2 * (size - 1) if inverse and onesided else size
    )
    require(
        dft_length >= MIN_LENGTH and size > 0 and max(size, dft_length) <= MAX_LENGTH,
        f"the length is not {MIN_LENGTH} to {MAX_LENGTH}: got dft_length {dft_length} for {size} samples",
    )
    basis = _make_basis(size, components, dft_length, inverse, onesided).astype(np.float32)
    permutation = [*range(signal_axis), *range(signal_axis + 1, last_axis), signal_axis, last_axis]
    leading = op.Gather(op.Shape(x), permutation[:-2])
    rows = op.Reshape(op.Transpose(x, perm=permutation), [-1, size * components])
    spectra = op.MatMul(rows, basis.reshape(size * components, -1))
    result = op.Reshape(spectra, op.Concat(leading, list(basis.shape[2:]), axis=0), allowzero=1)
    return op.Transpose(result, perm=np.argsort(permutation).tolist())


RULES = [_as_product]
