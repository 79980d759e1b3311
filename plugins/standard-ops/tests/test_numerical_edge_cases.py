"""Inputs on which a faster formula would lose accuracy, compared with float64."""

import math

import numpy as np
import pytest

import opweld
from opweld.testing import parse

MIN_SUBNORMAL = np.finfo(np.float32).smallest_subnormal
NORMS = {
    "y = LayerNormalization<epsilon=1e-12>(x, last)": (3,),
    "y, m, d = LayerNormalization<epsilon=1e-12>(x, last)": (3,),
    "h = Sub(x, x) s = Add(x, h) y = LayerNormalization<epsilon=1e-12, axis=2>(s, one)": (2, 3),
    "y = InstanceNormalization<epsilon=1e-12>(x, ones, zeros)": (2, 3),
    "y = GroupNormalization<epsilon=1e-12, num_groups=1>(x, ones, zeros)": (1, 2, 3),
}


def run_graph(text, x, **constants):
    case = parse(text, opset=21, values={"x": x} | constants)
    return opweld.InferenceSession(case.model).run(None, case.requests[0])[0]


@pytest.mark.parametrize(("nodes", "axes"), NORMS.items())
@pytest.mark.parametrize("noise", [0, 1e-5])
@pytest.mark.parametrize("channels_last", [False, True])
def test_norms_of_constant_and_nearly_constant_rows(nodes, axes, noise, channels_last):
    rng, shape = np.random.default_rng(0), (5, 6, 7, 111)
    offsets = rng.standard_normal([1 if axis in axes else size for axis, size in enumerate(shape)]) * 300
    x = np.float32(offsets * (1 + noise * rng.standard_normal(shape)))
    centered = x - x.mean(axes, float, keepdims=True)
    expected = centered / np.sqrt((centered**2).mean(axes, keepdims=True) + 1e-12)
    if channels_last:
        x = np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    text = f"(float[n,6,h,111] x, float[111] last, float[1] one, float[6] ones, float[6] zeros) => (y) {{ {nodes} }}"
    y = run_graph(text, x, last=np.ones(111), one=[1], ones=np.ones(6), zeros=np.zeros(6))
    np.testing.assert_allclose(y, expected, atol=1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_softmax_preserves_subnormal_probabilities(axis):
    x = np.tile(np.float32([0, -40, -86.5, -87.5, -95, -102, -110, -1e4, -np.inf]), (9, 1)).swapaxes(1, axis)
    y = run_graph(f"(float[n,m] x) => (y) {{ y = Softmax<axis={axis}>(x) }}", x)
    np.testing.assert_allclose(y, np.exp(x.astype(float)), rtol=2e-5, atol=MIN_SUBNORMAL)
    assert (y[x > -103] > 0).all()


@pytest.mark.parametrize("op", ["Exp", "Sigmoid", "Softplus"])
def test_exponential_tails_are_accurate(op):
    x = np.float32([-40, -86.5, -87.5, -89, -95, -102, -110, -np.inf])
    y = run_graph(f"(float[n] x) => (y) {{ y = {op}(x) }}", x)
    np.testing.assert_allclose(y, np.exp(x.astype(float)), rtol=2e-6, atol=MIN_SUBNORMAL)


@pytest.mark.parametrize(("op", "exact"), [("Tanh", math.tanh), ("Erf", math.erf)])
def test_tanh_and_erf_are_accurate_and_saturate_at_one(op, exact):
    magnitudes = np.concatenate([np.geomspace(1e-30, 3e38, 2001), np.linspace(0, 10, 4001), [np.inf, np.nan]])
    x = np.float32([*magnitudes, *-magnitudes])
    y = run_graph(f"(float[n] x) => (y) {{ y = {op}(x) }}", x)
    np.testing.assert_allclose(y, [*map(exact, x.tolist())], rtol=5e-7)
    assert not (abs(y) > 1).any()
    assert (abs(y[abs(x) > 9.1]) == 1).all()


@pytest.mark.parametrize("channels", [1, 16])
@pytest.mark.parametrize("op", ["AveragePool<kernel_shape=[7,7]>", "GlobalAveragePool"])
def test_average_of_a_constant_integer_is_exact(op, channels):
    offsets = np.arange(256, dtype=np.float32).reshape(-1, 1, 1, 1)
    y = run_graph(f"(float[n,c,h,w] x) => (y) {{ y = {op}(x) }}", np.tile(offsets, (1, channels, 7, 7)))
    assert (y == offsets).all()


@pytest.mark.parametrize("length", [20, 400, 4096])
def test_a_negative_real_bin_of_an_stft_has_the_phase_plus_pi(length):
    x = np.random.default_rng(0).standard_normal((2, 9 * length), np.float32)
    y = run_graph(f"(float[2,n] x) => (y) <int64 hop = {{{length}}}> {{ y = STFT(x, hop, , hop) }}", x)
    real, imaginary = np.moveaxis(y[:, :, [0, -1]], -1, 0)
    assert ((imaginary > 0) == (real < 0)).all()
    assert np.abs(imaginary).max() < 1e-9


def test_powers_are_correctly_rounded_and_keep_their_special_cases():
    special = [0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 1e-42, 1e38, np.inf, -np.inf, np.nan]
    operands = np.float32([*special, *range(4, 20), *np.random.default_rng(0).uniform(0, 9, 99)])
    with np.errstate(all="ignore"):
        expected = np.float32(operands[:, None].astype(float) ** operands.astype(float))
    y = run_graph("(float[n,1] x, float[m] e) => (y) { y = Pow(x, e) }", operands[:, None], e=operands)
    is_exact_integer = (expected == np.round(expected)) & (np.abs(expected) < 2**24)
    np.testing.assert_array_equal(y[is_exact_integer], expected[is_exact_integer])
    np.testing.assert_allclose(y, expected, rtol=1.2e-7, atol=MIN_SUBNORMAL)


@pytest.mark.parametrize("offset", [0, 3.3, 1e30])
@pytest.mark.parametrize(
    "node", ["LayerNormalization<epsilon=0.1>(x, one)", "InstanceNormalization<epsilon=0.1>(x, one, zero)"]
)
def test_constant_row_normalizes_to_zero(node, offset):
    text = f"(float[1,1,n] x, float[1] one, float[1] zero) => (y) {{ y = {node} }}"
    assert not run_graph(text, np.full((1, 1, 77), offset, np.float32), one=[1], zero=[0]).any()


@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize("last", [0, 1])
def test_ties_in_short_rows(op, last):
    x = np.random.default_rng(0).integers(0, 3, (700, 5)).astype(np.float32)
    y = run_graph(f"(float[n,m] x) => (y) {{ y = {op}<axis=1, keepdims=0, select_last_index={last}>(x) }}", x)
    find = getattr(np, op.lower())
    np.testing.assert_array_equal(y, 4 - find(x[:, ::-1], 1) if last else find(x, 1))


def test_swish_across_magnitudes():
    x = np.float32([*np.linspace(-80, 80, 999), 200, -200, 1e10, -1e10, 3e38, -3e38, np.inf, np.nan])
    with np.errstate(over="ignore"):
        expected = x / (1 + np.exp(-x.astype(float)))
    y = run_graph("(float[n] x) => (y) { s = Sigmoid(x) y = Mul(x, s) }", x)
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-38)
    np.testing.assert_allclose(y[abs(x) < 5], expected[abs(x) < 5], rtol=1e-6)
