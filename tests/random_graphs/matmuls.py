"""MatMul and Gemm, with the reshapes, transposes, scales and post-ops around them."""

from random_graphs import arithmetic, movement
from random_graphs.builder import broadcast_shapes, multiply_dims, to_dim


def add_matmul(g, a, b):
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else []
    return g.add_op("MatMul", a, b, shape=[*broadcast_shapes(a.shape[:-2], b.shape[:-2]), *rows, *columns])


def add_linear(g, x, columns):
    y = add_matmul(g, x, g.add_weights([x.shape[-1], columns], g.make_initializer(x.shape[-1][0])))
    if g.draw_bool(20):
        return y
    return g.add_binary(
        "Add", y, g.add_weights(g.choose_mostly([columns], g.draw_broadcast_shape(y.shape, enlarge=False)))
    )


def add_dense(g):
    x = g.choose_source((2, 3, 4, 1), static=g.choose_mostly([-1], []))
    return arithmetic.add_post_ops(g, add_linear(g, x, g.draw_dim(static=True)))


def add_sibling_matmuls(g):
    """Adds two matmuls with one input, as in a gated feed-forward layer."""
    x, columns = g.choose_source((3, 2), static=[-1]), g.draw_dim(static=True)
    gate = arithmetic.add_post_ops(g, add_linear(g, x, columns))
    return g.add_binary(g.choose(["Mul", "Add"]), gate, add_linear(g, x, columns))


def add_gemm(g, x=None):
    x = x or g.choose_source((2,), static=[-1])
    trans_a, trans_b, columns = g.draw_bool(15), g.draw_bool(50), g.draw_dim(static=True)
    rows, k = x.shape[:: -1 if trans_a else 1]
    w = g.add_weights([k, columns][:: -1 if trans_b else 1], g.make_initializer(k[0]))
    addend = g.choose_mostly(
        g.add_weights(g.choose_mostly([columns], g.draw_broadcast_shape([rows, columns], enlarge=False), percent=40)),
        None,
    )
    alpha, beta = (g.choose_mostly(None, 0.5, -2.0, 0.0, percent=25) for _ in range(2))
    attrs = {"transA": int(trans_a), "transB": int(trans_b), "alpha": alpha, "beta": beta}
    return arithmetic.add_post_ops(g, g.add_op("Gemm", x, w, addend, shape=[rows, columns], **attrs))


def add_flattened_matmul(g):
    """Flattens the input to a matrix for a matmul, and usually restores its leading dimensions."""
    x = g.choose_source((3, 4), static=[-1])
    axis = g.choose_mostly(x.rank - 1, 1, percent=30)
    groups = [x.shape[:axis], x.shape[axis:]]
    flat = movement.add_reshape(g, x, list(map(multiply_dims, groups)), groups)
    y = (
        add_gemm(g, flat)
        if g.draw_bool(50)
        else arithmetic.add_post_ops(g, add_linear(g, flat, g.draw_dim(static=True)))
    )
    if y.shape[:-1] != flat.shape[:1] or g.draw_bool(20):
        return y
    return movement.add_reshape(g, y, [*g.choose_mostly(x.shape[:axis], x.shape[:axis][::-1]), y.shape[-1]])


def _add_transformed_operand(g, shape):
    """Returns a value of `shape` that may be the output of a Transpose, a Reshape or a scaling."""
    order = g.draw_permutation(len(shape)) if g.draw_bool(60) else list(range(len(shape)))
    stored = [shape[axis] for axis in order]
    if len(stored) > 1 and g.draw_bool(40):
        x = movement.add_reshape(g, g.add_weights([*stored[:-2], multiply_dims(stored[-2:])]), stored)
    else:
        x = g.choose([g.add_input, g.add_input, g.add_weights])(stored)
    if order != sorted(order):
        x = movement.add_transpose(g, x, [order.index(axis) for axis in range(len(shape))])
    return g.add_binary(g.choose(["Mul", "Div"]), x, g.choose([0.25, 3.0, -1.0])) if g.draw_bool(25) else x


def add_batched_matmul(g):
    a = (
        g.choose_source((3, 4, 2, 1, 5))
        if g.draw_bool(30)
        else _add_transformed_operand(g, g.draw_shape(g.choose([3, 4, 2, 1, 5]), max_elements=2000))
    )
    batch = g.choose_mostly(a.shape[:-2], g.draw_broadcast_shape(a.shape[:-2]), [], percent=40)
    b = _add_transformed_operand(
        g, g.choose_mostly([*batch, a.shape[-1], g.draw_dim(17)], [to_dim(a.shape[-1])], percent=7)
    )
    y = add_matmul(g, a, b)
    for _ in range(g.draw_index(4)):
        y = (
            g.choose([movement.add_transpose, movement.add_random_reshape, arithmetic.add_post_op])(g, y)
            if y.rank
            else y
        )
    return y


MOTIFS = [
    add_dense,
    add_dense,
    add_sibling_matmuls,
    add_gemm,
    add_flattened_matmul,
    add_batched_matmul,
    add_batched_matmul,
    add_batched_matmul,
]
