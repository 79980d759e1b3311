"""Grouped ConvTranspose against ONNX Runtime, for each input packing and each tile size."""

import numpy as np
import pytest
from oracle import run_onnxruntime

from opweld.testing import assert_fuses


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    ("group", "k", "filters"),
    [(75, 1, 1), (3, 1, 1), (1, 5, 7), (2, 9, 3), (9, 2, 5), (11, 3, 1), (3, 5, 8), (2, 3, 83)],
)
def test_random_geometry(group, k, filters, rank, seed):
    rng = np.random.default_rng([group, rank, seed])
    sizes = [*rng.integers(2, 5, rank - 1).tolist(), [3, 11, 230 if rank == 1 else 17][seed]]
    kernel, strides, dilations = (rng.integers(low, high, rank).tolist() for low, high in ((2, 6), (1, 5), (1, 4)))
    pads, output_padding = rng.integers(0, 2, 2 * rank).tolist(), rng.integers(0, strides).tolist()
    text = f"""(float{[2, group * k, *sizes]} x, float{[group * k, filters, *kernel]} W,
        float[{group * filters}] B) => (y) {{
        y = ConvTranspose<{group=}, {strides=}, {dilations=}, {pads=}, {output_padding=}>(x, W, B) }}"""
    assert_fuses(
        text, ["ConvTranspose"], ["transposed_convolution"], plugins=[], oracle=run_onnxruntime, near_misses=False
    )
