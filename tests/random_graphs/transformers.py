"""Embeddings, attention with its masks, and layers of which only some rows reach an output."""

import math

import numpy as np

from random_graphs import arithmetic, matmuls, movement
from random_graphs.builder import ONE, broadcast_shapes, multiply_dims, to_dim


def _choose_tokens(g, width=None):
    return g.choose_source((3,), [-1], lambda _: [g.draw_dim(3), g.draw_dim(33), width or g.choose([8, 16, 6, 48])])


def _add_embedding_sum(g):
    batch, length, width = g.draw_dim(3), g.draw_dim(17), g.choose([8, 16, 6, 33])
    total = None
    for _ in range(1 + g.draw_index(3)):
        rows = g.choose([11, 2, 1])
        if g.draw_bool(20):
            ids, rows = movement.add_range(g, length), max(*length, 1)
        else:
            shape = (
                g.choose_mostly([batch, length], [ONE, length], [length], [batch, ONE], percent=25)
                if total
                else [batch, length]
            )
            ids = g.add_input(
                shape, g.choose_mostly("int64", "int32"), lambda shape, n=rows: g.rng.integers(-n, n, shape)
            )
        table = g.add_weights([rows, g.choose_mostly(width, 1, percent=5)])
        term = g.add_op("Gather", table, ids, shape=[*ids.shape, table.shape[1]])
        total = g.add_binary("Add", total, term) if total else term
    return total


def add_embedding(g):
    return arithmetic.add_norm(g, _add_embedding_sum(g))


def _add_padding_mask(g, batch, length):
    """Each row is ones and then zeros, or has zeros at random positions. A row may be fully masked."""
    scattered, min_length = g.draw_bool(25), g.choose_mostly(1, 0, percent=25)

    def draw_mask(shape):
        if scattered:
            return g.rng.integers(0, 2, shape)
        return np.arange(shape[1]) < g.rng.integers(min(min_length, shape[1]), shape[1] + 1, (shape[0], 1))

    return g.add_input([batch, length], "int64", draw_mask)


def _add_causal_mask(g, rows, columns):
    if rows.static and columns.static and g.draw_bool(50):
        return g.add_constant(np.tri(rows[0], columns[0], g.choose_mostly(0, 1, -1)), "bool")
    if g.opset >= 14 and g.draw_bool(40):
        ones = movement.add_expand(g, g.add_constant(1), [rows, columns])
        return g.add_cast(
            g.add_op("Trilu", ones, g.choose_mostly(None, g.add_ints(1)), upper=g.choose_mostly(0, 1)), "bool"
        )
    is_future = g.add_binary(
        "Greater", movement.add_range(g, columns), movement.add_unsqueeze(g, movement.add_range(g, rows), [1]), "bool"
    )
    return g.add_op("Not", is_future)


def _apply_mask(g, scores, padding):
    rows, columns = scores.shape[-2:]
    mask_value = g.choose([-10000.0, float(np.finfo(np.float32).min), -math.inf, -1e9, -3.0])
    kind = g.draw_index(4)
    if kind == 3:
        return g.add_binary(
            "Add",
            scores,
            g.choose([g.add_input, g.add_weights])(g.draw_broadcast_shape(scores.shape, enlarge=g.draw_bool(20))),
        )
    if kind == 2 or scores.rank != 4 or padding.shape[1] != columns:
        keep = _add_causal_mask(g, rows, columns)
    else:
        keep = movement.add_unsqueeze(g, padding, [1, 2])
        if g.draw_bool(30):
            keep = movement.add_expand(g, keep, [padding.shape[0], ONE, rows, columns])
    if kind == 0 and mask_value > -math.inf:
        return g.add_binary(
            "Add", scores, g.add_binary("Mul", g.add_binary("Sub", 1.0, g.add_cast(keep, g.float)), mask_value)
        )
    keep, mask_value = g.add_cast(keep, "bool"), g.add_constant(mask_value)
    if g.draw_bool(50):
        return g.add_binary("Add", scores, g.add_op("Where", keep, g.add_constant(0), mask_value, dtype=g.float))
    operands = [keep, scores, mask_value] if g.draw_bool(50) else [g.add_op("Not", keep), mask_value, scores]
    return g.add_op("Where", *operands, shape=broadcast_shapes(keep.shape, scores.shape), dtype=g.float)


def _apply_scale(g, x, factor):
    return g.add_binary("Div", x, 1 / factor) if g.draw_bool(50) else g.add_binary("Mul", x, factor)


def _add_attention(g, q, keys, v, padding):
    """`keys` are transposed already."""
    factor, scale_position = g.choose_mostly(max(q.shape[-1][0], 1) ** -0.5, -0.5, 4.0), g.draw_index(4)
    if scale_position == 1:
        q = _apply_scale(g, q, factor)
    if scale_position == 2:
        q, keys = (_apply_scale(g, x, abs(factor) ** 0.5) for x in (q, keys))
    scores = matmuls.add_matmul(g, q, keys)
    if scale_position == 0:
        scores = _apply_scale(g, scores, factor)
    for _ in range(g.choose([1, 0, 1, 2])):
        scores = _apply_mask(g, scores, padding)
    weights = g.add_op("Softmax", scores, axis=g.choose_mostly(g.draw_axis(scores.rank, -1), -2, 1, percent=5))
    if g.draw_bool(15):  # PyTorch's guard for fully masked rows
        weights = g.add_op("Where", g.add_op("IsNaN", weights, dtype="bool"), g.add_constant(0), weights, dtype=g.float)
    return matmuls.add_matmul(g, weights, v)


def _split_heads(g, x, count, size, perm=(0, 2, 1, 3)):
    return movement.add_transpose(g, movement.add_reshape(g, x, [*x.shape[:2], count, size]), list(perm))


def _repeat_kv_heads(g, x, repeats):
    """Repeats each key or value head `repeats` times, for grouped-query attention."""
    batch, heads, *rest = x.shape
    expanded = movement.add_expand(g, movement.add_unsqueeze(g, x, [2]), [batch, heads, to_dim(repeats), *rest])
    return movement.add_reshape(g, expanded, [batch, multiply_dims([heads, to_dim(repeats)]), *rest])


def _add_self_attention(g, x, padding):
    kv_heads, size, repeats = g.choose([2, 1, 3]), g.choose([4, 16, 5, 1, 32]), g.choose_mostly(1, 2, percent=15)
    heads, value_size = kv_heads * repeats, g.choose_mostly(size, 3)
    widths = [heads * size, kv_heads * size, kv_heads * value_size]
    memory = g.add_input([x.shape[0], g.draw_dim(17), x.shape[2]]) if g.draw_bool(10) else x
    if memory is x and g.draw_bool(25):
        q, k, v = movement.add_split(g, matmuls.add_linear(g, x, sum(widths)), 2, widths)
    else:
        q, k, v = (matmuls.add_linear(g, y, width) for y, width in zip([x, memory, memory], widths, strict=True))
    q, v = _split_heads(g, q, heads, size), _split_heads(g, v, kv_heads, value_size)
    if repeats == 1 and not g.draw_bool(50):
        keys = _split_heads(g, k, kv_heads, size, (0, 2, 3, 1))
    else:
        k = _split_heads(g, k, kv_heads, size)
        if g.draw_bool(20):
            past = g.draw_dim(5)
            k, v = (_append_to_cache(g, y, past) for y in (k, v))
        if repeats > 1:
            k, v = (_repeat_kv_heads(g, y, repeats) for y in (k, v))
        keys = movement.add_transpose(g, k, [0, 1, 3, 2])
    context = _add_attention(g, q, keys, v, padding)
    if context.rank != 4:
        return context
    context = movement.add_transpose(g, context, g.choose_mostly([0, 2, 1, 3], [2, 0, 1, 3], percent=4))
    return movement.add_reshape(g, context, [*context.shape[:2], multiply_dims(context.shape[2:])])


def _append_to_cache(g, x, past):
    shape = [*x.shape[:2], past.map_sizes(int.__add__, x.shape[2]), x.shape[3]]
    present = g.add_op("Concat", g.add_input([*x.shape[:2], past, x.shape[3]]), x, shape=shape, axis=2)
    g.outputs.append(present)
    return present


def add_decomposed_attention(g):
    """Adds attention over inputs that are already split into heads."""
    batch = g.draw_shape(g.choose([2, 1, 0, 3]), max_elements=8)
    rows, size = g.draw_dim(33), g.draw_dim(17)
    columns = g.choose_mostly(rows, g.draw_dim(48), percent=40)
    q = g.add_input([*batch, rows, size])
    k, v = (
        g.add_input([*g.choose_mostly(batch, g.draw_broadcast_shape(batch)), columns, width])
        for width in (size, g.choose_mostly(size, to_dim(3)))
    )
    keys = movement.add_transpose(g, k, [*range(k.rank - 2), k.rank - 1, k.rank - 2])
    return _add_attention(g, q, keys, v, _add_padding_mask(g, (batch or [ONE])[0], columns))


def add_rotary_embedding(g):
    """Rotary embeddings: x * cos + (-second half, first half) * sin."""
    half = g.choose([2, 8, 1, 17])
    x = g.add_input([g.draw_dim(3), g.choose([2, 1, 3]), g.draw_dim(17), 2 * half])
    first, second = (
        movement.add_slice(g, x, 3, 0, half),
        movement.add_slice(g, x, 3, half, g.choose([movement.END, 2 * half])),
    )
    halves = g.choose_mostly([g.add_op("Neg", second), first], [second, first], percent=5)
    rotated = g.add_op("Concat", *halves, shape=x.shape, axis=g.draw_axis(4, 3))
    shape = g.choose([[x.shape[0], ONE, *x.shape[2:]], x.shape[2:], g.draw_broadcast_shape(x.shape, enlarge=False)])
    cos, sin = (g.add_weights(shape) for _ in range(2))
    return g.add_binary("Add", g.add_binary("Mul", x, cos), g.add_binary("Mul", rotated, sin))


def add_attention_operator(g):
    if g.opset < 23:
        return add_decomposed_attention(g)
    batch, rows, columns, heads, size = (
        g.draw_dim(3),
        g.draw_dim(17),
        g.draw_dim(33),
        g.choose([2, 1]),
        g.choose([4, 16, 5]),
    )
    q = g.add_input([batch, heads * g.choose([1, 2]), rows, size])
    k, v = (g.add_input([batch, heads, columns, size]) for _ in range(2))
    mask = (
        g.add_input([*g.choose([[], [batch, ONE]]), rows, columns], g.choose([g.float, "bool"]))
        if g.draw_bool(50)
        else None
    )
    return g.add_op(
        "Attention",
        q,
        k,
        v,
        mask,
        is_causal=g.draw_index(2),
        scale=g.choose_mostly(None, 0.3),
        softcap=g.choose_mostly(None, 2.0),
    )


def add_encoder(g):
    """Adds encoder layers, and a pooling head that reads one token or the unmasked ones."""
    x = _add_embedding_sum(g) if g.draw_bool(20) else _choose_tokens(g)
    if x.rank != 3:
        return x
    padding, width = _add_padding_mask(g, *x.shape[:2]), x.shape[-1]
    for _ in range(g.choose([1, 1, 2])):
        if x.rank == 3 and not g.draw_bool(20):
            context = matmuls.add_linear(g, _add_self_attention(g, x, padding), width)
            x = g.add_binary("Add", context, x) if context.shape == x.shape else context
        if g.draw_bool(50):
            x = arithmetic.add_norm(g, x)
        if g.draw_bool(50):
            x = g.add_binary(
                "Add",
                matmuls.add_linear(
                    g, arithmetic.add_decomposed_activation(g, matmuls.add_linear(g, x, 17)), x.shape[-1]
                ),
                x,
            )
    if g.draw_bool(15) and x.shape[:-1] == padding.shape:
        return g.add_reduce(
            "ReduceSum", g.add_binary("Mul", x, g.add_cast(movement.add_unsqueeze(g, padding, [-1]), g.float)), [1], 0
        )
    return movement.add_selection(g, x, g.choose_mostly(1, 0, 2)) if g.draw_bool(60) else x


def add_rowwise_chain(g):
    """Adds operators that are row-wise or nearly so, and then a selection of rows."""
    x = _choose_tokens(g)
    for _ in range(1 + g.draw_index(4)):
        step = g.choose([arithmetic.add_post_op, arithmetic.add_norm, arithmetic.add_softmax, None, None])
        x = step(g, x) if step else matmuls.add_linear(g, x, g.choose([x.shape[-1], x.shape[1], 5]))
    return movement.add_selection(g, x)


MOTIFS = [
    add_encoder,
    add_encoder,
    add_encoder,
    add_decomposed_attention,
    add_decomposed_attention,
    add_attention_operator,
    add_embedding,
    add_rotary_embedding,
    add_rowwise_chain,
    add_rowwise_chain,
]
