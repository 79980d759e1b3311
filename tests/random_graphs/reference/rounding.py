"""The errors that the accuracy contract allows. Each perturbed run injects them with its own seed."""

import functools
import math

import numpy as np

MATMUL_ERROR = 5e-5  # of |x| @ |w|
CONV_ERROR = 1e-4  # of that sum over a convolution's window, or of the image's median sum
SUM_ERROR = 4e-6  # of the sum of the terms' magnitudes
FUNCTION_ERROR = 4e-6  # of the result of Exp and other transcendental functions
ROUNDING_ERROR = 5e-7  # of the operands of an addition, or the result of a multiplication
CONSTANT_ROW_ERROR = 2e-5  # absolute, in the normalization of a constant row
FLOAT32 = np.finfo(np.float32)
MAX_EXACT_INTEGER = 2.0**24

# A run injects this fraction of each bound, and the checker divides by it. The remainder is a margin
# for a result that crosses a discontinuity, such as Floor, and is then also rounded differently.
INJECTED_FRACTION = 0.8

_UNIFORM_NOISE = np.random.default_rng(0).uniform(-1, 1, 2**19)
_SIGNS = np.sign(_UNIFORM_NOISE)


class Rounding:
    """Floats are stored as float64, and each node's result is rounded once to `dtype`."""

    def __init__(self, dtype, seed=None):
        self.dtype, self._seed = dtype, seed
        self.rng = None if seed is None else np.random.default_rng(seed)
        self.start_node()

    def start_node(self, is_strict=False, has_exact_sums=False):
        """`is_strict`: the node must be correctly rounded. `has_exact_sums`: its sums of integers are exact."""
        self.is_strict, self.has_exact_sums = is_strict, has_exact_sums
        self.has_error, self.undefined = False, ""

    def round_to_dtype(self, x):
        return np.asarray(x, self.dtype).astype(np.float64)

    def _draw_noise(self, noise, shape):
        count = math.prod(shape)
        start = self.rng.integers(max(len(noise) - count, 1))
        return (noise[start : start + count] if count <= len(noise) else np.resize(noise, count)).reshape(shape)

    def _apply_error(self, value, bound):
        """Seeds 0 to 4 add the full bound with a random sign; later seeds cycle through error distributions."""
        match self._seed % 5 if self._seed > 4 else 0:
            case 1:  # equal values get equal errors, as in a kernel
                bits = np.asarray(value, np.float32).view(np.uint32) * (self.rng.integers(2**32, dtype=np.uint32) | 1)
                return value + np.where(bits >> 31, bound, -bound)
            case 2:
                return value + bound * self._draw_noise(_UNIFORM_NOISE, np.shape(value))
            case 3:
                return value + bound * self._draw_noise(_UNIFORM_NOISE, np.shape(value)) * 10 ** self.rng.uniform(-3, 0)
            case 4:  # a few nodes round coarsely, so that terms cancel and near values become equal
                grid = 2 ** np.floor(np.log2(2 * bound))
                return np.where((grid > 0) & (self.rng.random() < 0.3), np.round(value / grid) * grid, value)
        return value + bound * self._draw_noise(_SIGNS, np.shape(value))

    def add_error(self, value, bound):
        """Returns `value` perturbed by at most `bound()`."""
        if self.rng is None:
            return value
        bound = bound()
        self.has_error = self.has_error or bool(np.any(bound))
        perturbed = self._apply_error(value, np.where(np.isfinite(bound), bound, 0) * INJECTED_FRACTION)
        magnitude = np.abs(value)
        if (is_tiny := (magnitude < FLOAT32.tiny) & (magnitude > 0)).any():  # a kernel may flush subnormals
            perturbed = np.where(is_tiny & (self._draw_noise(_SIGNS, np.shape(value)) > 0), 0, perturbed)
        return np.where(magnitude > np.finfo(self.dtype).max / 2, value, perturbed)

    def add_arithmetic_error(self, value, bound):
        return value if self.is_strict else self.add_error(value, bound)

    def add_function_error(self, value, cancelled=0):
        """`cancelled` is the magnitude of terms that the function's formula subtracts, as 1 in `exp(x) - 1`."""
        return self.add_error(value, lambda: FUNCTION_ERROR * np.abs(value) + ROUNDING_ERROR * np.abs(cancelled))

    def mutate_zero_signs(self, x):
        """Randomizes the signs of zeros, which eliminating `+ 0` or reordering a maximum may change."""
        return x if self.rng is None or x.all() else np.where(x == 0, 0.0 * self._draw_noise(_SIGNS, x.shape), x)

    def mark_undefined(self, reason, condition):
        if condition:
            self.undefined = reason

    def check_overflow(self, magnitudes):
        """Marks the result undefined if `magnitudes` overflow, as it then depends on the order of the terms."""
        overflows = np.isfinite(magnitudes) & (magnitudes > np.finfo(self.dtype).max)
        self.mark_undefined("a sum or product overflows", overflows.any())

    def compute_sum(self, x, axes):
        total = functools.partial(np.sum, axis=axes, keepdims=True)
        magnitudes = total(np.abs(x))
        self.check_overflow(magnitudes)
        return self.add_error(
            total(x), lambda: SUM_ERROR * magnitudes * self._is_inexact(magnitudes, lambda: total(x != np.round(x)))
        )

    def compute_matmul(self, a, b):
        def count_non_integers():
            return (a != np.round(a)) @ np.ones(b.shape) + np.ones(a.shape) @ (b != np.round(b))

        return self._compute_bilinear(
            np.matmul, a, b, lambda sums: MATMUL_ERROR * sums * self._is_inexact(sums, count_non_integers)
        )

    def compute_convolution(self, convolve, x, w):
        def count_non_integers():
            return (x != np.round(x)).any(tuple(range(1, x.ndim)), keepdims=True) | (w != np.round(w)).any()

        def compute_bound(sums):
            images = np.where(np.isfinite(sums), sums, 0)
            medians = np.median(images, range(1, sums.ndim), keepdims=True) if sums.size else 0
            return CONV_ERROR * np.maximum(sums, medians) * self._is_inexact(sums, count_non_integers)

        return self._compute_bilinear(convolve, x, w, compute_bound)

    def _is_inexact(self, magnitudes, count_non_integers):
        return (count_non_integers() > 0) | (magnitudes > MAX_EXACT_INTEGER) if self.has_exact_sums else True

    def _compute_bilinear(self, multiply, x, w, bound):
        sums = multiply(np.abs(x), np.abs(w))
        self.check_overflow(sums)
        if np.isinf(sums).any():  # float64 has no wider type in which to tell an overflow from an infinite term
            overflows = np.isinf(sums) & np.isfinite(multiply(np.abs(x) * 2.0**-64, np.abs(w)))
            self.mark_undefined("a sum or product overflows", overflows.any())
        return self.add_error(multiply(x, w), lambda: bound(sums))
