"""softmax(q @ (x @ Wk + bk).T) @ (x @ Wv + bv)  ->  (softmax((q @ Wk.T) @ x.T) @ x) @ Wv + bv, for each head

With one query, Wk and Wv then multiply one row per sequence instead of one per token. The key bias adds the same
constant to every score of a query, which softmax cancels.
"""

from typing import NamedTuple

import numpy as np

from opweld import Array, Builder, Context, Decline, Node, Priority, Value, dims, require
from opweld_attention.operator import Inputs
from opweld_native import costs


class Projection(NamedTuple):
    fc: Node
    x: Value  # [batch, tokens, hidden_size]
    weights: Array  # [heads, hidden_size, head_size]
    bias: Array | None  # [heads, 1, head_size]


def reassociate_projections(context: Context) -> None:
    for node in context.graph.nodes():
        if node.op == "FusedAttention" and _has_one_query(operands := Inputs.of(node)):
            if (keys := _match_projection(operands.k)) and (values := _match_projection(operands.v)):
                try:
                    for fc in (keys.fc, values.fc):
                        context.require_ours(fc, up_to=Priority.PACKED_SPECIALIZED)
                    context.require_no_decision(node.output)
                    context.replace(node, _build_reassociated(context.op, node, keys, values))
                except Decline as decline:
                    context.decline(node, str(decline))


def _has_one_query(operands: Inputs) -> bool:
    if operands.query_rows is None:
        return operands.q.known_shape()[2] == 1 != operands.k.known_shape()[2]
    mark_rows = operands.query_rows.made_by("MarkRows")
    index_shape = mark_rows.input("numbers").shape if mark_rows else None
    return index_shape is not None and dims.multiply_dims(index_shape) == operands.query_rows.known_shape()[0]


def _match_projection(heads: Value) -> Projection | None:
    """The FC that `heads` is split from, if it has constant weights, no post-ops and no other consumer."""
    transpose = heads.made_by("Transpose")
    split = transpose and transpose.input(0).made_by("Reshape")
    fc = split and split.input(0).made_by("FC")
    if not (transpose and split and fc) or list(transpose.attrs["perm"]) != [0, 2, 1, 3]:
        return None
    if any(len(node.output.users) > 1 or node.output.is_output for node in (transpose, split, fc)):
        return None
    x, weights, bias, shape = fc.input("x"), fc.input("weights"), fc.optional("bias"), split.output.known_shape()
    sizes = dims.static(shape[2:])
    has_known_attributes = fc.schema and fc.attrs.keys() <= fc.schema.attributes - {"reshape"}
    is_affine = has_known_attributes and not fc.attrs.get("post_ops")
    if not (sizes and is_affine) or x.rank != 3 or fc.output.shape != (*shape[:2], sizes[0] * sizes[1]):
        return None
    if weights.constant is None or (bias and bias.constant is None) or not weights.constant.size:
        return None
    by_head = weights.constant.reshape(-1, *sizes).swapaxes(0, 1)
    return Projection(fc, x, by_head, bias.known_constant().reshape(sizes[0], 1, -1) if bias else None)


def _multiply_per_head(op: Builder, x: Value, weights: Array) -> Value:
    """Multiplies [batch, heads, tokens, size] by one matrix per head. With one token, the batch forms the GEMM rows."""
    perm = [2, 1, 0, 3] if x.known_shape()[2] == 1 else None
    return op.Transpose(op.MatMul(op.Transpose(x, perm=perm), weights), perm=perm) if perm else op.MatMul(x, weights)


def _build_reassociated(op: Builder, node: Node, keys: Projection, values: Projection) -> Value:
    operands, (heads, _, head_size) = Inputs.of(node), keys.weights.shape
    require(
        not operands.keep and not node.attrs.get("softcap"),
        "softcap and keep must be absent: they depend on the key bias",
    )
    head_counts = operands.q.known_shape()[1], heads, len(values.weights)
    require(len(set(head_counts)) == 1, f"q, k and v must have equal head counts; got {head_counts}")
    is_profitable = costs.estimate_reassociation_saving(head_size) >= 0
    require(is_profitable, f"the head size must be at least {costs.PER_HEAD_READ_COST}; got {head_size}")
    require(keys.bias is None or np.isfinite(keys.bias).all(), "the key bias must be finite; got NaN or infinity")
    q, k = _multiply_per_head(op, operands.q, keys.weights.swapaxes(1, 2)), op.Unsqueeze(keys.x, [1])

    def apply_attention(v: Value) -> Value:
        output = op.like(node, q=q, k=k, v=v).output
        output.shape = (*node.output.known_shape()[:3], v.known_shape()[3])
        return output

    v = k if values.x is keys.x else op.Unsqueeze(values.x, [1])
    result = _multiply_per_head(op, apply_attention(v), values.weights)
    if values.bias is None:
        return result
    has_keys = operands.query_rows and operands.key_rows and operands.key_rows.shape == operands.query_rows.shape
    if has_keys and not node.attrs.get("zero_rows"):
        return op.Add(result, values.bias)
    # The softmax weights sum to 1, except for a query that is zeroed or has no keys.
    ones = op.Expand(np.ones(1, np.float32), op.Concat(op.Shape(v, end=3), [1], axis=0))
    return op.Add(result, op.Mul(apply_attention(ones), values.bias))
