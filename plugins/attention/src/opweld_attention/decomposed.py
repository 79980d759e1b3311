"""Softmax(masked(q @ k * scale)) @ v  ->  FusedAttention(q, k, v, masks)

Exporters apply the scale and the masks in different orders, so the pass traverses the graph from each Softmax.
"""

import functools

from opweld import Context, Decline, Node, Value, dims, require
from opweld_attention import heads, scores
from opweld_attention.operator import Inputs, ZeroRows


def fuse_attention(context: Context) -> None:
    for softmax in context.graph.nodes():
        if softmax.op == "Softmax" and softmax.attached and (score_chain := scores.find_score_chain(softmax.input(0))):
            try:
                _fuse_softmax(context, score_chain, softmax)
            except Decline as decline:
                context.decline(softmax, str(decline))


def _find_output_chain(softmax: Node) -> list[Node]:
    """The nodes after `softmax`, up to the MatMul with the values."""
    nodes, weights = [], softmax.output
    for where in weights.users:
        is_nan = where.input(0).made_by("IsNaN") if where.op == "Where" else None
        if is_nan and is_nan.input(0) is where.input(2) is weights and where.input(1).scalar == 0:
            if dims.fits(where.input(1).shape, weights.shape):
                nodes = [is_nan, where]
    weights = nodes[-1].output if nodes else weights
    while consumer := next((user for user in weights.users if user.op in ("Reshape", "MatMul")), None):
        nodes.append(consumer)
        if consumer.op == "MatMul" and consumer.input(0) is weights is not consumer.input(1):
            return nodes
        if consumer.op == "MatMul":
            break
        weights = consumer.output
    raise Decline(f"the Softmax output must be the first operand of a MatMul; got {[x.op for x in weights.users]}")


def _check_no_external_consumers(nodes: list[Node]) -> None:
    for node in nodes[:-1]:
        require(not node.output.is_output, f"the result of {node.op} is a graph output")
        for user in node.output.users:
            require(user in nodes, f"the result of {node.op} has another consumer ({user.op})")


def _fuse_softmax(context: Context, score_chain: list[Node], softmax: Node) -> None:
    op, output_chain = context.op, _find_output_chain(softmax)
    qk_matmul, value_matmul, nodes = score_chain[0], output_chain[-1], [*score_chain, softmax, *output_chain]
    require(softmax.output.dtype == "float32", f"the element type is {softmax.output.dtype}; expected float32")
    axis = softmax.attrs["axis"]
    require(axis in (-1, len(softmax.output.known_shape()) - 1), f"Softmax axis must be the last axis; got {axis}")
    _check_no_external_consumers(nodes)
    terms = scores.parse_scores(op, score_chain)
    (q, q_scale), (k, k_scale) = (heads.extract_scale(op, x) for x in qk_matmul.operands)
    v = value_matmul.input(1)
    for name, x in zip("qkv", (q, k, v), strict=True):
        require(2 <= len(x.known_shape()) <= 4, f"{name} must have rank 2 to 4; got {x.rank}")
    k, inner_scale = heads.extract_scale(op, heads.swap_last_axes(op, k))

    layout = heads.HeadLayout(op, [node.output for node in nodes], q)
    for node in nodes:
        if node.op == "Reshape":
            layout.check_reshape(node.input(0), node.output)
        elif node is not qk_matmul and node.op != "IsNaN":
            inner = next(x for x in node.operands if x.producer in nodes)
            require(
                inner.rank == node.output.rank,
                f"{node.op} broadcasts the scores from rank {inner.rank} to {node.output.rank}",
            )

    def expand_to_4d(x: Value, consumer: Node) -> Value:
        if consumer.output.rank != 4:
            return layout.expand_to_4d(x)
        return x if x.rank == 4 else op.Unsqueeze(x, list(range(4 - len(x.known_shape()))))

    q = expand_to_4d(q, qk_matmul)
    k, v = (heads.remove_head_repeat(op, x, q) for x in (expand_to_4d(k, qk_matmul), expand_to_4d(v, value_matmul)))
    biases = [expand_to_4d(*term) for term in terms.biases]
    mask, keep = (term and expand_to_4d(*term) for term in (terms.mask, terms.keep))
    fused = op.FusedAttention(
        *Inputs(q, k, v, mask, None, functools.reduce(op.Add, biases) if biases else None, keep),
        scale=terms.scale * q_scale * k_scale * inner_scale,
        softcap=terms.softcap or None,
        dropped=terms.dropped,
        zero_rows=int(ZeroRows.ANY_NAN) if output_chain[0].op == "IsNaN" else None,
    )
    # If batch and heads were merged only for the matmuls, the Reshape that splits them is replaced too.
    consumers = [*value_matmul.output.users]
    if len(consumers) == 1 and consumers[0].op == "Reshape" and consumers[0].output.shape == fused.shape:
        if not value_matmul.output.is_output:
            return context.replace(consumers[0], fused)
    return context.replace(value_matmul, layout.restore_rank(fused, len(value_matmul.output.known_shape())))
