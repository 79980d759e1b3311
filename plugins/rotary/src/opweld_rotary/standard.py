"""ONNX's RotaryEmbedding(x, cos, sin, positions)  ->  Rotate(x, Gather(cos, positions), Gather(sin, positions))

All layers share the looked-up tables.
"""

import functools
from collections.abc import Callable

from opweld import Builder, Context, Decline, Node, Value, dims, require


def lower_rotary_embeddings(context: Context) -> None:
    op = context.op

    @functools.cache
    def gather_table(cache: Value, positions: Value | None, pairs: int, head_axis: int) -> Value:
        rows = op.Gather(cache, positions) if positions else cache
        require(rows.rank == 3, f"the gathered cos and sin must be [batch, tokens, pairs]; got shape {rows.shape}")
        return op.Unsqueeze(rows if rows.known_shape()[2] == pairs else op.Slice(rows, [0], [pairs], [2]), [head_axis])

    for node in context.graph.nodes():
        if node.op == "RotaryEmbedding":
            try:
                context.replace(node, _lower_node(op, node, gather_table))
            except Decline as decline:
                context.decline(node, str(decline))


def _lower_node(op: Builder, node: Node, gather_table: Callable[[Value, Value | None, int, int], Value]) -> Value:
    x, heads, shape = node.input(0), node.attrs.get("num_heads", 0), node.input(0).known_shape()
    require(
        len(shape) == 4 or (len(shape) == 3 and heads > 0),
        f"expected rank 4, or rank 3 with num_heads > 0; got rank {len(shape)} and num_heads {heads}",
    )
    head_size = shape[-1] if len(shape) == 4 else dims.divide_exactly(shape[-1], heads)
    if not isinstance(head_size, int):
        raise Decline(f"the head size must be static; got input shape {shape}")
    pairs, odd = divmod(node.attrs["rotary_embedding_dim"] or head_size, 2)
    require(
        0 < pairs <= head_size // 2 and not odd,
        f"rotary_embedding_dim must be even and in [2, {head_size}]; got {2 * pairs + odd}",
    )
    cos, sin = (
        gather_table(node.input(index), node.optional(3), pairs, 1 if len(shape) == 4 else 2) for index in (1, 2)
    )
    attributes = {"pairs": pairs, "interleaved": int(bool(node.attrs["interleaved"])), "per_pair": 1}
    if len(shape) == 4:
        return op.Rotate(x, cos, sin, **attributes)
    return op.Reshape(
        op.Rotate(op.Reshape(x, [0, 0, heads, head_size]), cos, sin, **attributes), [0, 0, heads * head_size]
    )
