"""The int16 micro-kernels of every x86 vector size and method, whichever instructions this CPU has."""

import ctypes
import itertools
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.no_rerun
TEST_DIRECTORY = Path(__file__).parent
LANE_COUNTS = {"avx2": 8, "avx512": 16}
METHODS = {"paired": 0, "vnni": 1}
# Without forced inlining, the tiles compile several times faster.
FLAGS = "-std=c++17 -shared -fPIC -fwrapv -Wno-psabi -Dalways_inline=unused".split()


@pytest.fixture(params=LANE_COUNTS, scope="module")
def isa(request):
    return request.param


@pytest.fixture(scope="module")
def library(isa, tmp_path_factory):
    path, source = tmp_path_factory.mktemp(isa) / "int16.so", TEST_DIRECTORY / "cpp/int16_emulation.cpp"
    flags = [*FLAGS, f"-DOPWELD_ISA={isa}", f"-I{TEST_DIRECTORY.parent / 'cpp'}"]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", path], check=True)
    return ctypes.CDLL(path)


def multiply_block(library, isa, method, x, weights):
    padded = np.pad(weights, [(0, 0), (0, -weights.shape[1] % LANE_COUNTS[isa])])
    y = np.empty((len(x), weights.shape[1]), np.float32)
    library.multiply_block(METHODS[method], len(x), *weights.shape, x.ctypes, padded.ctypes, y.ctypes)
    return y


@pytest.mark.parametrize("method", METHODS)
def test_every_tile_shape(library, isa, method):
    rng = np.random.default_rng(0)
    column_counts = range(library.get_panel_columns(), 0, 1 - LANE_COUNTS[isa])
    for row_count, column_count in itertools.product([*range(1, 7), 13], column_counts):
        k = rng.integers(70, 400).item()
        x, weights = rng.standard_normal((row_count, k), np.float32), rng.standard_normal((k, column_count), np.float32)
        actual = multiply_block(library, isa, method, x, weights)
        np.testing.assert_allclose(actual, x.astype(float) @ weights, rtol=0, atol=5e-4 * k**0.5)


@pytest.mark.parametrize("method", METHODS)
def test_sums_at_the_int32_limit_and_infinities(library, isa, method):
    x, weights = np.ones((5, 256), np.float32), np.ones((256, 11), np.float32)
    x[1], weights[:, 2], weights[7, 3] = -1, -1, -1
    x[3, 5:8], x[4, 200] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = (x[:, :, None] * weights).sum(1)
    np.testing.assert_allclose(multiply_block(library, isa, method, x, weights), expected, rtol=3e-4)
