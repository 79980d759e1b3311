"""The per-output bounds of docs/accuracy.md, on data that is adversarial for the paired GEMM and Winograd."""

import numpy as np
import pytest
from networks import Network

from opweld.testing import Runner
from opweld_native import _native

MATMUL_BOUND, CONV_BOUND = 5e-5, 1e-4
ROWS, K, COLUMNS = 47, 200, 340


@pytest.fixture(autouse=True)
def force_fast_paths(monkeypatch):
    monkeypatch.setattr(_native, "has_spare_adders", lambda: True)
    monkeypatch.setattr(_native, "instruction_set", lambda: "avx2")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def run_network(net, x):
    return Runner(net.build_model()).run({net.x: x})[0]


def run_fc(x, weights):
    net = Network(["rows", len(weights)])
    net.MatMul(net.x, weights)
    return run_network(net, x)


def run_bf16_fc(x, weights):
    """Truncates `weights` in place to values that are exactly representable in bfloat16."""
    weights.view(np.uint32)[...] &= 0xFFFF0000
    return run_fc(x, weights)


def run_concatenated_fc(x, weights):
    net = Network(["rows", len(weights)])
    net.Concat(net.MatMul(net.x, weights[:, :150].copy()), net.MatMul(net.x, weights[:, 150:].copy()), axis=1)
    return run_network(net, x)


def run_pointwise_conv(x, weights):
    net = Network([1, len(weights), "pixels"])
    net.Conv(net.x, weights.T[:, :, None].copy())
    return run_network(net, x.T[None].copy())[0].T


def insert_ignored_outliers(rng, x, w):
    """Outliers of many magnitudes, single and adjacent, in features that have zero weight in some outputs."""
    w[:2, ::7] = 0
    x[:, 0], x[::2, 1] = np.logspace(0, 9, ROWS), np.logspace(0, 9, ROWS)[::2]


def scale_features_ignored_by_one_head(rng, x, w):
    w[:100, :150] = 0
    x[:, :100] *= np.logspace(-2, 6, ROWS)[:, None]


def insert_sentinels(rng, x, w):
    w[5, ::2] = 0
    w *= 1e-3
    x[::3, 5], x[1::3] = -3.4e38, x[1::3] * 1e-20


def make_rows_of_mixed_density(rng, x, w):
    x *= rng.random(x.shape) < np.logspace(-2.3, 0, ROWS)[:, None]
    w *= np.exp(2 * rng.standard_normal(w.shape))


def make_all_rows_sparse(rng, x, w):
    x *= (rng.random(x.shape) < 0.05) * np.logspace(-20, 20, K)


def align_large_inputs_with_small_weights(rng, x, w):
    order = np.argsort(abs(w[:, :ROWS].T), axis=1)
    decay = np.exp(-np.arange(K) / np.logspace(0, 2, ROWS)[:, None])
    np.put_along_axis(x, order, decay, 1)


def make_probabilities(rng, x, w):
    x[...] = np.exp(np.eye(ROWS, K) * 25 + x - 25)
    w[...] = abs(w) * (rng.random(w.shape) > 0.2)


def make_tiny_weights(rng, x, w):
    x *= 1e20
    w *= np.logspace(-36, 2, COLUMNS)


def scale_rows(rng, x, w):
    x *= np.logspace(-34, 34, ROWS)[:, None]


def scale_features(rng, x, w):
    x *= np.logspace(-25, 25, K)
    w *= np.logspace(3, -25, K)[:, None]


def make_constant_rows(rng, x, w):
    x[...], w[:, ::2] = x[:, :1], 0.1


MATMUL_TRANSFORMS = [
    insert_ignored_outliers,
    scale_features_ignored_by_one_head,
    insert_sentinels,
    make_rows_of_mixed_density,
    make_all_rows_sparse,
    align_large_inputs_with_small_weights,
    make_probabilities,
    make_tiny_weights,
    scale_rows,
    scale_features,
    make_constant_rows,
]
MATMUL_RUNNERS = [run_fc, run_bf16_fc, run_concatenated_fc, run_pointwise_conv]


@pytest.mark.parametrize("transform", MATMUL_TRANSFORMS)
@pytest.mark.parametrize("run_matmul", MATMUL_RUNNERS)
def test_matmul_error_bound(rng, run_matmul, transform):
    x, w = rng.standard_normal((ROWS, K), np.float32), rng.standard_normal((K, COLUMNS), np.float32)
    transform(rng, x, w)
    y = run_matmul(x, w)
    x, w = x.astype(float), w.astype(float)
    subnormal_terms = abs(x) @ np.where(abs(w) < np.finfo(np.float32).tiny, abs(w), 0)  # may count as zero
    assert (abs(y - x @ w) <= MATMUL_BOUND * (abs(x) @ abs(w)) + subnormal_terms).all()


@pytest.mark.parametrize("run_matmul", MATMUL_RUNNERS)
def test_integers_and_lookups_are_exact(rng, run_matmul):
    x = rng.integers(-20, 20, (ROWS, K)).astype(np.float32)
    w = rng.standard_normal((K, COLUMNS), np.float32)
    np.testing.assert_array_equal(run_matmul(np.eye(K, dtype=np.float32), w), w)
    w[:, -1] = rng.integers(-4000, 4000, K)
    np.testing.assert_array_equal(run_matmul(x, w)[:, -1], x.astype(float) @ w[:, -1])


@pytest.mark.parametrize("run_matmul", MATMUL_RUNNERS)
@pytest.mark.parametrize("density", [0.04, 1])
def test_non_finite_input_affects_only_its_row(rng, run_matmul, density):
    x, w = rng.standard_normal((ROWS, K), np.float32), rng.standard_normal((K, COLUMNS), np.float32)
    x *= rng.random(x.shape) < density
    x[3, 199], x[20, 0], x[21, 7], w[7, ::2] = np.nan, np.inf, -np.inf, 0
    y = run_matmul(x, w)
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(y, np.einsum("rk,kc->rc", x.astype(float), w), atol=1e-4)


def test_matmul_error_bound_with_bias(rng):
    net = Network(["rows", K])
    x, w, bias = net.draw_normal(ROWS, K), net.draw_normal(K, COLUMNS), net.draw_normal(COLUMNS)
    w[1:, 5::90], x[:, 0], w[:, 200] = 0, 0, w[:, 200] * 1e-35
    x *= np.logspace(-2, 8, ROWS)[:, None]
    net.Add(net.MatMul(net.x, w), bias)
    y, x = run_network(net, x), x.astype(float)
    assert (abs(y - x @ w - bias) <= MATMUL_BOUND * (abs(x) @ abs(w) + abs(bias) / 16)).all()


def test_gated_fc_ignores_zero_weighted_outlier(rng):
    net = Network(["rows", K])
    x, gate, other = net.draw_normal(ROWS, K), net.draw_normal(K, COLUMNS), net.draw_normal(K, COLUMNS)
    x[::4, 0], gate[0], other[0, ::2] = 1.7e9, 0, 0
    net.Mul(net.Relu(net.MatMul(net.x, gate)), net.MatMul(net.x, other))
    y, x = run_network(net, x), x.astype(float)
    bound = 2 * MATMUL_BOUND * (abs(x) @ abs(gate)) * (abs(x) @ abs(other))
    assert (abs(y - np.maximum(x @ gate, 0) * (x @ other)) <= bound).all()


def compute_reference_conv(x, w, stride=1):
    patches = np.lib.stride_tricks.sliding_window_view(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)]), (3, 3), (2, 3))
    return np.einsum("nchwij,ocij->nohw", patches[:, :, ::stride, ::stride].astype(float), w, optimize=True)


def insert_sentinel_patches(rng, x, w):
    for index, fill in enumerate([-30, -300, -9999, 1e20]):
        x[0, :, 3:6, 7 * index + 2 : 7 * index + 4] = fill


def insert_spikes_with_positive_filters(rng, x, w):
    w[::2] = abs(w[::2])
    x[0, :, 2::8, 2::4] = np.logspace(1, 4, 21).reshape(3, 7)


def clear_taps(rng, x, w):
    w[:, :, 0] = 0
    x[0, :, 9, 11] = 1e20


def scale_down_one_image(rng, x, w):
    x[1] *= 1e-9
    x[1, :, 5, 6] = 1


def clear_majority_of_pixels(rng, x, w):
    x[:, :, :, 11:] = 0


def scale_up_one_filter(rng, x, w):
    w[3] *= 1e4
    x[:, :, 6:15, 9:22] = 0


def scale_images(rng, x, w):
    x[0], x[1] = x[0] * 1e-30, x[1] * 5e37
    w *= 1e-3


@pytest.mark.parametrize(
    "transform",
    [
        insert_sentinel_patches,
        insert_spikes_with_positive_filters,
        clear_taps,
        scale_down_one_image,
        clear_majority_of_pixels,
        scale_up_one_filter,
        scale_images,
    ],
)
@pytest.mark.parametrize(("stride", "kernel"), [(1, "winograd_convolution"), (2, "direct_convolution")])
def test_conv_error_bound(transform, stride, kernel):
    net = Network(["n", 96, "h", "w"])
    x, w = net.draw_normal(2, 96, 21, 30), net.draw_normal(100, 96, 3, 3)
    transform(net.rng, x, w)
    net.Conv(net.x, w, pads=[1] * 4, strides=[stride] * 2)
    runner = Runner(net.build_model())
    assert [step.kernel for step in runner.report.steps] == [kernel]
    sums = compute_reference_conv(abs(x), abs(w), stride)
    bound = CONV_BOUND * np.maximum(sums, np.median(sums, (1, 2, 3), keepdims=True))
    assert (abs(runner.run({net.x: x})[0] - compute_reference_conv(x, w, stride)) <= bound).all()


def test_conv_of_binary_mask_is_exact_and_preserves_zeros():
    net = Network([1, 32, 28, 30])
    mask, w = np.ones((1, 32, 28, 30), np.float32), net.draw_normal(48, 32, 3, 3)
    mask[:, :, 9:18, 7:21], w[5] = 0, 1
    net.Conv(net.x, w, pads=[1] * 4)
    np.testing.assert_array_equal(run_network(net, mask)[:, 5], compute_reference_conv(mask, w)[:, 5])
    net = Network([1, 32, 28, 30])
    net.Conv(net.x, abs(w) / 7, pads=[1] * 4)
    assert not run_network(net, mask)[:, :, 10:17, 8:20].any()
