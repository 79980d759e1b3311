"""Reductions, normalizations, matmuls, attention and recurrent layers."""

import math

import numpy as np

from random_graphs.reference.elementwise import (
    align_to_axis,
    compute_add,
    compute_mul,
    compute_sigmoid,
    quantize_linear,
)
from random_graphs.reference.rounding import CONSTANT_ROW_ERROR, FUNCTION_ERROR, ROUNDING_ERROR, SUM_ERROR


def reduce_mean(r, x, axes):
    count = math.prod(x.shape[axis] for axis in axes)
    total = r.compute_sum(x, axes)
    r.mark_undefined("a mean has no elements", total.size and not count)
    return r.add_function_error(total / count)


def reduce_max(r, x, axes):
    r.mark_undefined("NaN is unordered", np.isnan(x).any())
    return x.max(axes, keepdims=True, initial=-np.inf)


def _make_reduction(function):
    def reduce_axes(r, x, axes, keepdims):
        axes = tuple({range(x.ndim)[axis] for axis in axes})
        result = function(r, x, axes)
        return result if keepdims else result.squeeze(axes)

    return reduce_axes


def _compute_softmax(r, x, axis=-1, flattens=False, logarithm=False):
    axes = tuple(range(axis % x.ndim, x.ndim)) if flattens else axis
    shifted = x - x.max(axes, keepdims=True, initial=-np.inf)
    shifted = r.add_error(shifted, lambda: ROUNDING_ERROR * abs(shifted))
    total = r.compute_sum(np.exp(shifted), axes)
    return (
        r.add_error(shifted - np.log(total), lambda: FUNCTION_ERROR)
        if logarithm
        else r.add_function_error(np.exp(shifted) / total)
    )


def _normalize_axes(r, x, axes, epsilon, centers=True):
    count = math.prod(x.shape[axis] for axis in axes)
    if centers and x.size:
        # A small epsilon must not amplify the rounding error of a constant row's mean.
        max_error = np.where(np.ptp(x, axes, keepdims=True) == 0, CONSTANT_ROW_ERROR * math.sqrt(epsilon), np.inf)
        x = x - r.add_error(
            x.mean(axes, keepdims=True), lambda: np.fmin(SUM_ERROR * abs(x).mean(axes, keepdims=True), max_error)
        )
    return r.add_function_error(x / np.sqrt(r.compute_sum(x * x, axes) / count + epsilon))


def _compute_layer_norm(r, x, scale, bias=None, *, axis, epsilon, centers=True):
    y = compute_mul(r, _normalize_axes(r, x, tuple(range(axis % x.ndim, x.ndim)), epsilon, centers), scale)
    return y if bias is None else compute_add(r, y, bias)


def _compute_instance_norm(r, x, scale, bias):
    y = _normalize_axes(r, x, tuple(range(2, x.ndim)), 1e-5)
    return compute_add(r, compute_mul(r, y, align_to_axis(scale, 1, x.ndim)), align_to_axis(bias, 1, x.ndim))


def _compute_batch_norm(r, x, *parameters, epsilon=1e-5):
    scale, bias, center, variance = (align_to_axis(item, 1, x.ndim) for item in parameters)
    factor = r.add_function_error(scale / np.sqrt(variance + epsilon))
    return compute_add(r, compute_mul(r, compute_add(r, x, -center), factor), bias)


def _compute_gemm(r, a, b, c=None, *, transA, transB, alpha=1.0, beta=1.0):  # noqa: N803
    r.has_exact_sums = r.has_exact_sums and alpha == 1 and c is None
    y = r.compute_matmul(a.T if transA else a, b.T if transB else b)
    y = y if alpha == 1 else r.add_function_error(y * alpha)
    r.mark_undefined("beta is 0 beside NaN or infinity", c is not None and beta == 0 and not np.isfinite(c).all())
    return (
        y
        if c is None
        else compute_add(r, y, np.broadcast_to(c if beta == 1 else r.add_function_error(c * beta), y.shape))
    )


def _compute_integer_matmul(_, a, b, a_zero=None, b_zero=None):
    a, b = (x.astype(np.float64) - (0 if zero is None else zero) for x, zero in ((a, a_zero), (b, b_zero)))
    return (a @ b).astype(np.int32)


def _compute_quantized_matmul(r, a, a_scale, a_zero, b, b_scale, b_zero, *output_parameters):
    return quantize_linear(r, _compute_integer_matmul(r, a, b, a_zero, b_zero) * a_scale * b_scale, *output_parameters)


def _compute_attention(r, q, k, v, mask=None, *, is_causal, scale=None, softcap=0):
    r.has_exact_sums = False
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = r.add_function_error(r.compute_matmul(q, k.swapaxes(2, 3)) * (scale or q.shape[3] ** -0.5))
    if softcap:
        scores = r.add_function_error(np.tanh(scores / softcap) * softcap)
    bias = np.zeros(()) if mask is None else np.where(mask, 0.0, -np.inf) if mask.dtype == bool else mask
    is_visible = np.tri(*scores.shape[2:], dtype=bool) | (not is_causal)
    # ONNX's formula adds -inf to such a mask value, while ONNX Runtime skips the key.
    r.mark_undefined("a mask holds NaN or infinity for a future key", (~is_visible & ~(bias < np.inf)).any())
    bias = bias + np.where(is_visible, 0.0, -np.inf)
    is_fully_masked = (bias == -np.inf).all(-1, keepdims=True)
    has_no_finite_score = (scores + bias == -np.inf).all(-1, keepdims=True) & ~is_fully_masked
    r.mark_undefined("each score of a query is minus infinity", has_no_finite_score.any())
    return r.compute_matmul(np.where(is_fully_masked, 0, _compute_softmax(r, compute_add(r, scores, bias))), v)


def _run_lstm_cell(r, x, h, c, w, u, biases):
    i, o, f, candidate = np.split(
        compute_add(r, compute_add(r, r.compute_matmul(x, w), r.compute_matmul(h, u)), compute_add(r, *biases)), 4, 1
    )
    c = compute_add(r, compute_sigmoid(r, f) * c, compute_sigmoid(r, i) * r.add_function_error(np.tanh(candidate)))
    return compute_sigmoid(r, o) * r.add_function_error(np.tanh(c)), c


def _run_gru_cell(r, x, h, c, w, u, biases, linear_before_reset):
    input_gates, hidden_gates = (
        np.split(compute_add(r, r.compute_matmul(a, b), bias), 3, 1)
        for a, b, bias in ((x, w, biases[0]), (h, u, biases[1]))
    )
    update, reset = (compute_sigmoid(r, compute_add(r, input_gates[gate], hidden_gates[gate])) for gate in (0, 1))
    last = slice(2 * h.shape[1], None)
    memory = (
        reset * hidden_gates[2]
        if linear_before_reset
        else compute_add(r, r.compute_matmul(reset * h, u[:, last]), biases[1][last])
    )
    candidate = r.add_function_error(np.tanh(compute_add(r, input_gates[2], memory)))
    return r.add_function_error((1 - update) * candidate + update * h, abs(candidate) + abs(h)), c


def _make_recurrent(cell):
    def run_layer(r, x, w, u, bias=None, lengths=None, state=None, *, direction, hidden_size, **attrs):
        r.has_exact_sums = False
        y, last = np.zeros((len(x), len(w), x.shape[1], hidden_size)), []
        for index in range(len(w)):
            c = np.zeros(y.shape[2:])
            h = c if state is None else state[index]
            biases = np.zeros((2, w.shape[1])) if bias is None else bias[index].reshape(2, -1)
            for time in range(len(x))[:: -1 if index or direction == "reverse" else 1]:
                is_active = True if lengths is None else (time < lengths)[:, None]
                h, c = np.where(is_active, cell(r, x[time], h, c, w[index].T, u[index].T, biases, **attrs), (h, c))
                y[time, index] = np.where(is_active, h, 0)
            last.append(h)
        return [y, np.stack(last)]

    return run_layer


OPERATORS = {
    "Attention": _compute_attention,
    "BatchNormalization": _compute_batch_norm,
    "GRU": _make_recurrent(_run_gru_cell),
    "Gemm": _compute_gemm,
    "InstanceNormalization": _compute_instance_norm,
    "LSTM": _make_recurrent(_run_lstm_cell),
    "LayerNormalization": _compute_layer_norm,
    "LogSoftmax": lambda r, x, **attrs: _compute_softmax(r, x, logarithm=True, **attrs),
    "MatMul": lambda r, a, b: r.compute_matmul(a, b),
    "MatMulInteger": _compute_integer_matmul,
    "QLinearMatMul": _compute_quantized_matmul,
    "RMSNormalization": lambda r, x, scale, **attrs: _compute_layer_norm(r, x, scale, centers=False, **attrs),
    "ReduceL1": _make_reduction(lambda r, x, axes: r.compute_sum(abs(x), axes)),
    "ReduceL2": _make_reduction(
        lambda r, x, axes: r.add_function_error(np.sqrt(r.round_to_dtype(r.compute_sum(r.round_to_dtype(x * x), axes))))
    ),
    "ReduceMax": _make_reduction(reduce_max),
    "ReduceMean": _make_reduction(reduce_mean),
    "ReduceMin": _make_reduction(lambda r, x, axes: -reduce_max(r, -x, axes)),
    "ReduceSum": _make_reduction(lambda r, x, axes: r.compute_sum(x, axes)),
    "ReduceSumSquare": _make_reduction(lambda r, x, axes: r.compute_sum(x * x, axes)),
    "Softmax": _compute_softmax,
}
