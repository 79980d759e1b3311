"""Layers large enough for the paired GEMM and Winograd, and operators that are sensitive to the last bit."""

import numpy as np

from random_graphs import arithmetic, images, matmuls
from random_graphs.builder import to_dim

WIDTHS = (128, 96, 130, 192, 257)


def add_large_dense(g):
    x, columns = (
        g.add_input([*g.draw_shape(g.draw_index(2), max_elements=2), g.draw_dim(), g.choose(WIDTHS)]),
        g.choose(WIDTHS),
    )
    y = matmuls.add_linear(g, x, columns)
    if g.draw_bool(30):  # matmuls with one input share its packed rows
        other = matmuls.add_linear(g, x, columns)
        y = g.add_binary("Mul", arithmetic.add_activation(g, y), other) if g.draw_bool(50) else other
    return matmuls.add_linear(g, arithmetic.add_post_op(g, y), g.choose(WIDTHS)) if g.draw_bool(20) else y


def add_large_convolution(g):
    """Few channels on a large image, or many on a small one."""
    channels = g.choose([8, 16, 32, 64, 96])
    max_size = 33 if channels < 32 else 17 if channels < 96 else 8
    x = g.add_input(
        [g.choose_mostly(1, 2), channels, g.draw_dim(max_size, max_size // 2), g.draw_dim(max_size, max_size // 2)]
    )
    y = images.add_same_conv(g, x, g.choose([32, 64, 40]))
    return images.add_epilogue(g, y) if g.draw_bool(50) else y


def add_large_pointwise(g):
    x = g.add_input([g.draw_dim(2), g.choose(WIDTHS), g.draw_dim(8), g.draw_dim(8)])
    y = images.add_same_conv(g, x, g.choose(WIDTHS), 1)
    return images.add_same_conv(g, arithmetic.add_activation(g, y), g.choose(WIDTHS), 1) if g.draw_bool(30) else y


def _add_discontinuous_op(g, x):
    match g.draw_index(4):
        case 0:
            return g.add_cast(x, g.choose(["int64", "int32"]))
        case 1:
            return g.add_op(g.choose(["Floor", "Ceil"]), x)
        case 2:
            return g.add_op("Round", g.add_binary("Add", x, 0.5))
    return g.add_binary(g.choose(["Equal", "Greater", "Less"]), x, g.add_constant(g.choose([1, 3, 0, 7])), dtype="bool")


def add_exact_division(g):
    """Divides multiples of `divisor`, or their sums with integer weights, by it: the quotient is an integer."""
    divisor, kind = g.choose([25, 41, 3, 49, 255, 7]), g.draw_index(5)

    def draw_multiples(shape):
        return g.rng.integers(0, 9, shape) * divisor * (g.rng.random(shape) < density)

    def draw_integer_weights(shape):
        return g.rng.integers(-1, 3, shape) if signed else np.ones(shape)

    density, signed = g.choose([1, 0.1, 0.02]), g.draw_bool(70)
    if kind == 0:
        x = g.add_input(g.draw_shape(2), fill=draw_multiples)
    elif kind < 3:
        x = g.add_input([g.draw_dim(), g.choose([5, 17, 128])], fill=draw_multiples)
        x = matmuls.add_matmul(g, x, g.add_weights([x.shape[1], g.choose([3, 16, 128])], draw_integer_weights))
    else:
        x = g.add_input([1, g.choose([1, 3, 32]), g.draw_dim(17, 7), g.draw_dim(17, 7)], fill=draw_multiples)
        filters, kernel_size = g.choose([1, 32]), g.choose([3, 3, 1, 5])
        w = g.add_weights([filters, x.shape[1], kernel_size, kernel_size], draw_integer_weights)
        x = g.add_op("Conv", x, w, shape=[x.shape[0], to_dim(filters), *x.shape[2:]], pads=[kernel_size // 2] * 4)
    x = g.add_op("Div", x, g.add_constant(np.full(g.choose_mostly((), (1,)), divisor)))
    match g.draw_index(6):
        case 0:
            x = g.add_binary(g.choose(["Add", "Sub", "Mul"]), x, g.add_constant(g.choose([1, 3])))
        case 1:
            x = g.add_op(g.choose(["Relu", "Abs", "Neg"]), x)
    return _add_discontinuous_op(g, x) if g.opset >= 13 else g.add_op("Floor", x)


MOTIFS = [
    add_large_dense,
    add_large_dense,
    add_large_dense,
    add_large_convolution,
    add_large_pointwise,
    add_exact_division,
    add_exact_division,
]
