"""Element-wise operators, and quantization."""

import functools
import math

import numpy as np
from onnx import helper

from random_graphs.reference.rounding import FUNCTION_ERROR, ROUNDING_ERROR

_erfc = np.vectorize(math.erfc, [np.float64])
_erf = np.vectorize(math.erf, [np.float64])


def compute_add(r, a, b):
    total = a + b
    if total.dtype.kind != "f":
        return total
    # If one term absorbs the other, as a mask of -1e9 does, every summation order gives the same result.
    return r.add_arithmetic_error(
        total,
        lambda: ROUNDING_ERROR * (abs(a) + abs(b)) * ((r.round_to_dtype(total) != a) & (r.round_to_dtype(total) != b)),
    )


def compute_mul(r, a, b):
    product = a * b
    if product.dtype.kind != "f":
        return product
    r.check_overflow(abs(product))
    return r.add_arithmetic_error(product, lambda: ROUNDING_ERROR * abs(product))


def _compute_div(r, a, b):
    if a.dtype.kind != "f":
        return (a - np.fmod(a, b)) // b
    quotient = a / r.mutate_zero_signs(b)
    r.check_overflow(abs(quotient))
    return r.add_arithmetic_error(quotient, lambda: ROUNDING_ERROR * abs(quotient))


def _compute_pow(r, x, exponent):
    result = (r.mutate_zero_signs(x) if (exponent < 0).any() else x) ** exponent
    r.check_overflow(abs(result))
    return r.add_function_error(result)


def _compute_cast(r, x, to):
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if x.dtype.kind == "f" and dtype.kind in "iu":
        fits = (x > np.iinfo(dtype).min - 1.0) & (x < np.iinfo(dtype).max + 1.0)
        r.mark_undefined("a Cast is out of range", not fits.all())
    return x.astype(dtype)


def _compute_sign(r, x):
    r.mark_undefined("NaN is unordered", np.isnan(x).any())
    return np.sign(x)


def compute_sigmoid(r, x):
    small = np.exp(-abs(x))  # exp(-x) overflows where the result is still above 0
    return r.add_function_error(np.where(x < 0, small, 1) / (1 + small))


def _compute_hard_sigmoid(r, x, alpha=0.2, beta=0.5):
    return np.clip(compute_add(r, compute_mul(r, x, np.float64(alpha)), np.float64(beta)), 0, 1)


def _compute_elu(r, x, alpha=1.0, gamma=1.0):
    return r.add_function_error(gamma * np.where(x < 0, alpha * np.expm1(x), x), alpha * gamma * (x < 0))


def _compute_gelu(r, x, approximate):
    inner = math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)
    return r.add_function_error(
        x * (1 / (1 + np.exp(-2 * inner)) if approximate == "tanh" else _erfc(-x / math.sqrt(2)) / 2), x
    )


def _compute_softplus(r, x):
    return r.add_function_error(np.logaddexp(x, 0), 1)


def _compute_clip(r, x, low=None, high=None):
    max_value = np.finfo(r.dtype).max
    return np.minimum(np.maximum(x, -max_value if low is None else low), max_value if high is None else high)


def _compute_sum(r, *terms):
    return functools.reduce(functools.partial(compute_add, r), terms)


def align_to_axis(parameter, axis, rank):
    """Reshapes a vector to broadcast along `axis` of a tensor of `rank`. Returns a scalar unchanged."""
    return parameter.reshape([-1] + [1] * (rank - 1 - axis % rank)) if parameter.ndim else parameter


def quantize_linear(r, x, scale, zero):
    r.mark_undefined("NaN is quantized", np.isnan(x).any())
    levels = np.round(r.add_error(x / scale, lambda: FUNCTION_ERROR * abs(x / scale)))
    return np.clip(levels + zero, np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max).astype(zero.dtype)


def _dequantize_linear(r, x, scale, zero, axis=1):
    return compute_mul(r, x.astype(np.float64) - align_to_axis(zero, axis, x.ndim), align_to_axis(scale, axis, x.ndim))


def _quantize_dynamic(r, x):
    low, high = x.min(initial=0), x.max(initial=0)
    r.check_overflow(high - low)
    r.mark_undefined("a range is not finite, or is empty", not 1e-35 < high - low < np.inf)
    scale = r.round_to_dtype(
        r.add_error((high - low) / 255 or np.float64(1), lambda: ROUNDING_ERROR * (high - low) / 255)
    )
    zero = quantize_linear(r, -low, scale, np.uint8(0))
    return [quantize_linear(r, x, scale, zero), scale, zero]


def _wrap_exact(function):
    return lambda _, *inputs: function(*inputs)


def _wrap_inexact(function):
    return lambda r, x: r.add_function_error(function(x))


OPERATORS = {
    **{
        op: _wrap_exact(getattr(np, op.lower()))
        for op in "Abs Ceil Equal Floor Greater IsNaN Less Mod Round Where".split()
    },
    **{op: _wrap_inexact(getattr(np, op.lower())) for op in "Exp Log Tanh".split()},
    "Add": compute_add,
    "Cast": _compute_cast,
    "Clip": _compute_clip,
    "Cos": lambda r, x: r.add_function_error(np.cos(x), 1),
    "DequantizeLinear": _dequantize_linear,
    "Div": _compute_div,
    "DynamicQuantizeLinear": _quantize_dynamic,
    "Elu": _compute_elu,
    "Erf": _wrap_inexact(_erf),
    "Gelu": _compute_gelu,
    "HardSigmoid": _compute_hard_sigmoid,
    "HardSwish": lambda r, x: compute_mul(r, x, _compute_hard_sigmoid(r, x, 1 / 6)),
    "Identity": lambda _, x: x,
    "LeakyRelu": lambda r, x, alpha=0.01: np.where(x < 0, r.add_function_error(x * alpha), x),
    "Max": lambda _, *inputs: functools.reduce(np.maximum, inputs),
    "Mean": lambda r, *terms: r.add_function_error(_compute_sum(r, *terms) / len(terms)),
    "Min": lambda _, *inputs: functools.reduce(np.minimum, inputs),
    "Mish": lambda r, x: r.add_function_error(x * np.tanh(_compute_softplus(r, x))),
    "Mul": compute_mul,
    "Neg": _wrap_exact(np.negative),
    "Not": _wrap_exact(np.logical_not),
    "PRelu": lambda r, x, slope: np.where(x < 0, compute_mul(r, x, slope), x),
    "Pow": _compute_pow,
    "QuantizeLinear": quantize_linear,
    "Reciprocal": lambda r, x: _compute_div(r, np.float64(1), x),
    "Relu": lambda _, x: np.maximum(x, 0),
    "Selu": lambda r, x: _compute_elu(r, x, 1.67326319217681884765625, 1.05070102214813232421875),
    "Sigmoid": compute_sigmoid,
    "Sign": _compute_sign,
    "Sin": lambda r, x: r.add_function_error(np.sin(x), np.minimum(abs(x), 1)),
    "Softplus": _compute_softplus,
    "Softsign": _wrap_inexact(lambda x: x / (1 + abs(x))),
    "Sqrt": lambda r, x: r.add_arithmetic_error(np.sqrt(x), lambda: ROUNDING_ERROR * np.sqrt(x)),
    "Sub": lambda r, a, b: compute_add(r, a, -b),
    "Sum": _compute_sum,
}
