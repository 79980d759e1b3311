"""Element-wise operators, decomposed activations, reductions and normalizations."""

import math

from random_graphs.builder import ONE, broadcast_shapes

ACTIVATIONS = "Relu Tanh Sigmoid LeakyRelu HardSigmoid Softplus Abs Neg Erf Exp Elu Selu Softsign Identity".split()
OTHER_UNARY_OPS = "Sqrt Log Reciprocal Floor Ceil Round Sin Cos Sign".split()


def add_activation(g, x=None):
    x = x or g.choose_source()
    newer = ["HardSwish"] * (g.opset >= 14) + ["Mish"] * (g.opset >= 18) + ["Gelu"] * (g.opset >= 20)
    op = g.choose([*ACTIVATIONS, "Relu", "Clip", "Clip", *newer])
    if op == "Clip":
        low, high = (
            g.choose_mostly(g.add_constant(g.choose(bounds)), None, percent=20) for bounds in ([0, -1, 1], [6, 0.5])
        )
        return g.add_op(op, x, low, high)
    if op in ("LeakyRelu", "HardSigmoid", "Elu"):
        return g.add_op(op, x, alpha=g.choose([None, 1 / 6, 1.5, -0.5]))
    return g.add_op(op, x, approximate=g.choose(["none", "tanh"]) if op == "Gelu" else None)


def add_post_op(g, x=None):
    """Adds an operator that a matmul or a convolution can fuse as a post-op."""
    x = x or g.choose_source()
    match g.draw_index(4):
        case 0:
            return g.add_binary(g.choose(["Add", "Add", "Mul", "Sub"]), x, g.choose_operand(x))
        case 1:
            return add_activation(g, x)
        case 2:
            return g.add_binary(g.choose(["Mul", "Div", "Add", "Sub"]), x, g.choose([0.125, 3.0, 1.0, -2.0, 0.0]))
    return add_decomposed_activation(g, x)


def add_epilogue_program(g, x):
    """Adds Snake or a PRelu with a residual. Both read `x` twice, so neither is a sequence of post-ops."""
    alpha = g.add_weights(g.draw_broadcast_shape(x.shape, enlarge=False))
    if g.draw_bool(50):
        return g.add_binary("Sub", x, g.add_op("PRelu", x, alpha))
    sine = g.add_op("Sin", g.add_binary("Mul", x, alpha))
    return g.add_binary("Add", x, g.add_binary("Mul", g.add_binary("Mul", sine, sine), alpha))


def add_post_ops(g, x):
    for _ in range(g.choose([0, 1, 1, 2, 3, 10 * g.draw_bool(20)])):
        x = add_post_op(g, x)
    return add_epilogue_program(g, x) if g.draw_bool(8) else x


def add_elementwise_chain(g):
    x = g.choose_source()
    for _ in range(1 + g.draw_index(5)):
        match g.draw_index(7):
            case 0 | 1:
                x = add_post_op(g, x)
            case 2:
                op = g.choose(OTHER_UNARY_OPS)
                # Log(Sin) is 0 only at a maximum, which a kernel's rounding may hit and the perturbed runs miss.
                is_sinusoid = any(node.op_type in ("Sin", "Cos") and x.name in node.output for node in g.nodes)
                x = g.add_op("Neg" if op == "Log" and is_sinusoid else op, x)
            case 3:
                x = g.add_binary(g.choose(["Div", "Min", "Max", "Sub"]), x, g.choose_operand(x))
            case 4:
                x = g.add_binary("Pow", x, g.choose([2.0, 3.0, 0.5, -1.0, 1.0, 0.0, -0.5]))
            case 5:
                other = g.add_weights(g.draw_broadcast_shape(x.shape, enlarge=False))
                x = (
                    g.add_op("PRelu", x, other)
                    if g.draw_bool(50)
                    else g.add_op(g.choose(["Sum", "Mean", "Max"]), x, other, x)
                )
            case 6:
                other = g.add_weights(g.draw_broadcast_shape(x.shape, enlarge=False))
                condition = g.add_binary(
                    g.choose(["Greater", "Less", "Equal"]), x, g.choose([0.0, other]), dtype="bool"
                )
                x = g.add_op(
                    "Where", condition, x, other, shape=broadcast_shapes(condition.shape, x.shape), dtype=x.dtype
                )
    return x


def _multiply_with_half(g, x, gate):
    a, b, c = ([x, gate, 0.5][index] for index in g.draw_permutation(3))
    return g.add_binary("Mul", g.add_binary("Mul", a, b), c)


def add_decomposed_activation(g, x=None):
    x = x or g.choose_source()
    multiplicand = g.choose_operand(x) if g.draw_bool(5) else x
    match g.draw_index(6):
        case 0:
            inner = g.add_binary("Div", x, math.sqrt(2)) if g.draw_bool(50) else g.add_binary("Mul", x, math.sqrt(0.5))
            return _multiply_with_half(g, multiplicand, g.add_binary("Add", g.add_op("Erf", inner), 1.0))
        case 1:
            cube = g.add_binary("Pow", x, 3.0) if g.draw_bool(50) else g.add_binary("Mul", g.add_binary("Mul", x, x), x)
            inner = g.add_binary(
                "Mul", g.add_binary("Add", x, g.add_binary("Mul", cube, 0.044715)), math.sqrt(2 / math.pi)
            )
            return _multiply_with_half(g, multiplicand, g.add_binary("Add", g.add_op("Tanh", inner), 1.0))
        case 2:
            return g.add_binary(
                "Mul", multiplicand, g.add_op("Sigmoid", g.add_binary("Mul", x, 1.702) if g.draw_bool(40) else x)
            )
        case 3:
            gate = g.add_op(
                "Clip", g.add_binary("Add", x, 3.0), g.add_constant(0), g.add_constant(g.choose_mostly(6, 5))
            )
            return g.add_binary("Div", g.add_binary("Mul", multiplicand, gate), 6.0)
        case 4:
            return g.add_binary(
                "Mul",
                multiplicand,
                g.add_op("HardSigmoid", x, alpha=g.choose_mostly(1 / 6, 0.2), beta=g.choose_mostly(0.5, 0.4)),
            )
    return g.add_binary("Mul", multiplicand, g.add_op("Tanh", g.add_op("Softplus", x)))


def add_softmax(g, x=None):
    x = x or g.choose_source((2, 3, 1, 4))
    axis = g.choose_mostly(-1, g.draw_axis(x.rank), percent=30)
    if not g.draw_bool(30):
        return g.add_op(g.choose_mostly("Softmax", "LogSoftmax"), x, axis=axis)
    weights = g.add_op("Exp", g.add_binary("Sub", x, g.add_reduce("ReduceMax", x, [axis])))
    return g.add_binary("Div", weights, g.add_reduce("ReduceSum", weights, [g.choose_mostly(axis, 0)]))


def add_reduction(g):
    x = g.choose_source((2, 3, 1, 4, 5))
    axes = [g.draw_axis(x.rank, axis) for axis in g.draw_permutation(x.rank)[: 1 + g.draw_index(x.rank)]]
    op = g.choose("ReduceMean ReduceSum ReduceMax ReduceMin ReduceL2 ReduceL1 ReduceSumSquare".split())
    return g.add_reduce(op, x, axes, keepdims=g.choose([1, 0]))


def add_norm(g, x=None):
    """Adds LayerNorm or RMSNorm, as one operator or decomposed, often after a residual Add."""
    x = x or g.choose_source((3, 2, 1, 4), static=g.choose_mostly([-1], []))
    if g.draw_bool(40):
        x = g.add_binary("Add", x, g.choose_operand(x))
    first = x.rank - 1 if not g.draw_bool(15) else g.draw_index(x.rank)
    centers, epsilon = not g.draw_bool(35), g.choose([1e-5, 1e-12, 0.1])
    scale, bias = (
        g.add_weights(g.choose_mostly(x.shape[first:], g.draw_broadcast_shape(x.shape, enlarge=False)))
        for _ in range(2)
    )
    if g.opset >= (17 if centers else 23) and g.draw_bool(50):
        op, parameters = (
            ("LayerNormalization", [scale, g.choose_mostly(bias, None)]) if centers else ("RMSNormalization", [scale])
        )
        return g.add_op(op, x, *parameters, axis=g.draw_axis(x.rank, first), epsilon=epsilon)
    axes = [g.draw_axis(x.rank, axis) for axis in g.choose_mostly(range(first, x.rank), [0], percent=5)]
    if centers:
        x = g.add_binary("Sub", x, g.add_reduce("ReduceMean", x, axes))
    square = g.add_binary("Mul", x, x) if g.draw_bool(40) else g.add_binary("Pow", x, 2.0)
    root = g.add_op("Sqrt", g.add_binary("Add", g.add_reduce("ReduceMean", square, axes), epsilon))
    x = g.add_binary("Mul", x, g.add_op("Reciprocal", root)) if g.draw_bool(30) else g.add_binary("Div", x, root)
    x = g.add_binary("Mul", x, scale) if not g.draw_bool(10) else x
    return g.add_binary("Add", x, bias) if g.draw_bool(70) else x


def add_reduction_program(g):
    """Adds element-wise operators around reductions, as in an L2 normalization or GRN."""
    x = g.choose_source((3, 2, 4))
    axes = g.choose([[-1], [1], [-2, -1], [0, -1]])
    term = g.add_binary("Mul", x, x) if g.draw_bool(50) else g.add_op("Abs", x)
    norm = g.add_reduce(g.choose(["ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"]), term, axes)
    if g.draw_bool(30):
        norm = g.add_binary("Add", norm, g.add_reduce("ReduceMean", norm, [g.draw_axis(x.rank)]))
    return add_post_ops(g, g.add_binary(g.choose(["Div", "Mul"]), x, g.add_binary("Add", norm, 0.5)))


def add_integer_chain(g):
    x = g.add_input(g.draw_shape(g.draw_index(4)), g.choose(["int64", "int32"]))
    for _ in range(1 + g.draw_index(3)):
        op = g.choose(["Add", "Mul", "Sub", "Div", "Mod"])
        divisor = g.add_constant(g.choose([2, 1, -3, 7]), x.dtype)
        x = g.add_op(op, x, divisor) if op in ("Div", "Mod") else g.add_binary(op, x, g.choose_operand(x))
    return g.add_binary("Mul", g.add_cast(x, g.float), g.add_weights([ONE]))


MOTIFS = [
    add_elementwise_chain,
    add_elementwise_chain,
    add_decomposed_activation,
    add_activation,
    add_softmax,
    add_reduction,
    add_norm,
    add_norm,
    add_reduction_program,
    add_integer_chain,
]
