"""Fusable bodies in If and Loop, and recurrent layers."""

import numpy as np
from onnx import helper

from random_graphs import arithmetic, matmuls, movement


def _make_value_info(name, dtype, shape=None):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def _build_body(g, x, inputs=(), condition=()):
    """Builds a subgraph whose output has the shape of `x`, and which reads values of the outer graph."""
    outer, g.nodes = g.nodes, []
    tensors, outputs = list(g.tensors), list(g.outputs)
    y = x
    for _ in range(1 + g.draw_index(2)):
        y = matmuls.add_linear(g, y, x.shape[-1]) if g.draw_bool(60) else g.add_binary("Add", y, g.add_input(x.shape))
        y = arithmetic.add_activation(g, y)
    results = [*(_make_value_info(name, "bool", []) for name in condition), _make_value_info(y.name, y.dtype)]
    body = helper.make_graph(g.nodes, g.make_name("body"), inputs, results)
    g.nodes, g.tensors, g.outputs = outer, tensors, outputs
    return body


def add_if(g):
    x = g.choose_source((2, 3), static=[-1])
    condition = g.add_weights([], dtype="bool") if g.draw_bool(40) else g.add_input([], "bool")
    return g.add_op(
        "If", condition, shape=x.shape, dtype=x.dtype, then_branch=_build_body(g, x), else_branch=_build_body(g, x)
    )


def add_loop(g):
    x = g.choose_source((2, 3), static=[-1])
    carried, condition = x._replace(name=g.make_name("carried")), g.make_name("going")
    inputs = [
        _make_value_info(g.make_name("turn"), "int64", []),
        _make_value_info(condition, "bool", []),
        _make_value_info(carried.name, x.dtype),
    ]
    trip_count = g.add_weights([], lambda _: g.rng.integers(0, 4), "int64")
    body = _build_body(g, carried, inputs, [condition])
    return g.add_op("Loop", trip_count, g.add_constant(True, "bool"), x, shape=x.shape, dtype=x.dtype, body=body)


def add_recurrent(g):
    x = g.choose_source((3,), static=[-1])
    if any(0 in size for size in x.shape):  # the oracle aborts on these
        return x
    op, gates = g.choose([("LSTM", 4), ("GRU", 3)])
    direction, hidden = g.choose(["forward", "bidirectional", "reverse"]), g.choose([4, 16, 1, 17])
    direction_count, (length, batch, input_size) = 1 + (direction == "bidirectional"), x.shape
    w, r = (
        g.add_weights([direction_count, gates * hidden, size], g.make_initializer(hidden))
        for size in (input_size, hidden)
    )
    bias = g.add_weights([direction_count, 2 * gates * hidden]) if g.draw_bool(70) else None
    lengths = (
        g.add_input([batch], "int32", lambda shape: g.rng.integers(1, max(min(length), 1) + 1, shape))
        if g.draw_bool(20)
        else None
    )
    state = g.add_input([direction_count, batch, hidden]) if g.draw_bool(30) else None
    shapes = [[length, direction_count, batch, hidden], [direction_count, batch, hidden]][: 1 + g.draw_index(2)]
    attrs = {
        "direction": direction,
        "hidden_size": hidden,
        "linear_before_reset": g.draw_index(2) if op == "GRU" else None,
    }
    y = g.add_node(op, [x, w, r, bias, lengths, state], shapes, [x.dtype] * len(shapes), **attrs)[0]
    return movement.add_transpose(g, y, [0, 2, 1, 3]) if g.draw_bool(50) else y


MOTIFS = [add_if, add_loop, add_recurrent]
