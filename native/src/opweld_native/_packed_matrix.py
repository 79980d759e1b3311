"""Constant weights for the GEMM of opweld_kernel.h."""

from opweld import Array, release_pages
from opweld_native import _native


def pack_matrix(weights: Array, bias: Array | None = None) -> object:
    """Packs float32 `weights` [k, columns] and `bias` [columns] into a capsule, for `multiply` of opweld_kernel.h."""
    if weights.dtype != "float32" or weights.ndim != 2:
        raise ValueError(f"weights must be a float32 matrix; got {weights.dtype}{list(weights.shape)}")
    if bias is not None and (bias.dtype != "float32" or bias.shape != weights.shape[1:]):
        raise ValueError(f"bias must be float32[{weights.shape[1]}]; got {bias.dtype}{list(bias.shape)}")
    capsule = _native.pack_matrix(weights, bias)
    release_pages(weights)
    return capsule
