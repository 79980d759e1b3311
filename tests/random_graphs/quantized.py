"""Quantized matmuls and convolutions: dynamic, in the QDQ format, and as QLinear operators."""

import numpy as np

from random_graphs import arithmetic, images, matmuls


def _add_quantized_weights(g, shape, axis):
    """Returns integer weights, a scale and a zero point: per tensor, or per index of `axis`."""
    dtype = g.choose(["int8", "uint8"])
    midpoint = 0 if dtype == "int8" else 64
    # Seven bits: without VNNI, the oracle saturates sums of eight-bit matmuls.
    w = g.add_weights(shape, lambda sizes: g.rng.integers(midpoint - 63, midpoint + 64, sizes), dtype)
    scale_shape = (w.shape[axis][0],) if g.opset >= 13 and g.draw_bool(50) else ()
    zero = np.full(scale_shape, midpoint + g.choose_mostly(0, 3)) + (
        g.rng.integers(0, 3, scale_shape) if g.draw_bool(10) else 0
    )
    return w, g.add_constant(g.rng.uniform(0.002, 0.01, scale_shape), "float32"), g.add_constant(zero, dtype)


def _add_quantization_parameters(g, dtype=None):
    dtype = dtype or g.choose(["uint8", "int8"])
    zero = g.choose([128, 0, 117] if dtype == "uint8" else [0, -128, 5])
    return g.add_constant(g.choose([0.0213, 0.00871, 0.113]), "float32"), g.add_constant(zero, dtype)


def _add_quantize(g, x, dtype=None):
    scale, zero = _add_quantization_parameters(g, dtype)
    return g.add_op("QuantizeLinear", x, scale, zero, dtype=zero.dtype), scale, zero


def _add_dequantize(g, q, scale, zero, axis=None):
    return g.add_op("DequantizeLinear", q, scale, zero, dtype="float32", axis=axis if scale.rank else None)


def _add_qdq(g, x):
    q, *parameters = _add_quantize(g, x)
    return _add_dequantize(g, q, *(_add_quantization_parameters(g, q.dtype) if g.draw_bool(5) else parameters))


def _require_float32(motif):
    return lambda g: motif(g) if g.float == "float32" else matmuls.add_dense(g)


def _add_dynamic_quantize(g, x):
    return g.add_node("DynamicQuantizeLinear", [x], [x.shape, [], []], ["uint8", "float32", "uint8"])


def _add_rescale(g, sums, x_scale, w_scale):
    y = g.add_cast(sums, "float32")
    if g.draw_bool(20):
        return g.add_binary("Mul", g.add_binary("Mul", y, x_scale), w_scale)
    return g.add_binary("Mul", y, g.add_binary("Mul", x_scale, w_scale))


def add_dynamic_matmul(g):
    x = g.choose_source((3, 2, 4), static=[-1])
    q, scale, zero = _add_dynamic_quantize(g, x)
    for _ in range(g.choose([1, 1, 3])):
        columns = g.draw_dim(static=True)
        w, w_scale, w_zero = _add_quantized_weights(g, [x.shape[-1], columns], 1)
        zeros = [g.choose_mostly(zero, None, percent=5), g.choose_mostly(w_zero, None)]
        y = _add_rescale(
            g, g.add_op("MatMulInteger", q, w, *zeros, shape=[*x.shape[:-1], columns], dtype="int32"), scale, w_scale
        )
        y = arithmetic.add_post_ops(g, g.add_binary("Add", y, g.add_weights([columns])) if g.draw_bool(70) else y)
    return y


def add_dynamic_conv(g):
    x = images.choose_image(g)
    q, scale, zero = _add_dynamic_quantize(g, x)
    weights, attrs, shape = images.draw_conv_geometry(g, x)
    w = g.add_weights(weights, dtype="uint8")
    sums = g.add_op(
        "ConvInteger", q, w, zero, g.add_constant(g.choose([128, 0, 117]), "uint8"), shape=shape, dtype="int32", **attrs
    )
    return images.add_per_channel_op(g, _add_rescale(g, sums, scale, g.add_constant(0.003)))


def add_qdq_matmul(g):
    x = g.choose_source((2, 3, 4, 1), static=[-1])
    x = x if g.draw_bool(15) else _add_qdq(g, x)
    columns = g.draw_dim(static=True)
    axis = g.choose_mostly(1, 0)
    y = matmuls.add_matmul(g, x, _add_dequantize(g, *_add_quantized_weights(g, [x.shape[-1], columns], axis), axis))
    y = _add_qdq(g, y) if g.draw_bool(30) else y
    y = arithmetic.add_post_ops(g, g.add_binary("Add", y, g.add_weights([columns])) if g.draw_bool(60) else y)
    return _add_qdq(g, y) if g.draw_bool(60) else y


def add_qdq_conv(g):
    x = _add_qdq(g, images.choose_image(g))
    weights, attrs, shape = images.draw_conv_geometry(g, x)
    w, bias = (
        _add_dequantize(g, *_add_quantized_weights(g, weights, 0), 0),
        g.add_weights(weights[:1]) if g.draw_bool(60) else None,
    )
    y = g.add_op("Conv", x, w, bias, shape=shape, **attrs)
    y = arithmetic.add_post_op(g, y) if g.draw_bool(50) else y
    return _add_qdq(g, y) if g.draw_bool(70) else y


def add_qlinear_matmul(g):
    x = g.choose_source((2, 3), static=[-1])
    q, columns = _add_quantize(g, x, "uint8"), g.draw_dim(static=True)
    parameters = _add_quantization_parameters(g, "uint8")
    y = g.add_op(
        "QLinearMatMul",
        *q,
        *_add_quantized_weights(g, [x.shape[-1], columns], 1),
        *parameters,
        shape=[*x.shape[:-1], columns],
    )
    return _add_dequantize(g, y, *parameters)


def add_qlinear_conv(g):
    x = images.choose_image(g)
    weights, attrs, shape = images.draw_conv_geometry(g, x)
    q, parameters = _add_quantize(g, x, "uint8"), _add_quantization_parameters(g, "uint8")
    bias = (
        g.add_weights(weights[:1], lambda sizes: g.rng.integers(-999, 999, sizes), "int32") if g.draw_bool(60) else None
    )
    return _add_dequantize(
        g,
        g.add_op("QLinearConv", *q, *_add_quantized_weights(g, weights, 0), *parameters, bias, shape=shape, **attrs),
        *parameters,
    )


MOTIFS = [
    _require_float32(motif)
    for motif in (
        add_dynamic_matmul, add_dynamic_matmul, add_dynamic_conv, add_qdq_matmul, add_qdq_conv, add_qlinear_matmul,
        add_qlinear_conv,
    )
]  # fmt: skip
