"""Operators on several residual streams ("branches"), which are [..., branches, size] or [..., branches * size]."""

import numpy as np

from opweld import Builder, Node, Value, require
from opweld_microsoft_ops.mapping import cast_like, cast_to_float32, declare_operator, get_static_size

ENGRAM_MIN_MAGNITUDE = 1e-6


def _group_branches(op: Builder, node: Node) -> Value:
    """The first input in float32, as [..., branches, size]."""
    x, branch_count = cast_to_float32(op, node.input(0)), node.attrs.get("num_branches", 0)
    if not branch_count:
        return x
    width = get_static_size(node.input(0), -1)
    require(
        branch_count > 0 and width % branch_count == 0,
        f"num_branches is {branch_count}; expected a divisor of the width {width}",
    )
    return op.Reshape(x, [*[0] * (len(x.known_shape()) - 1), branch_count, width // branch_count])


def _restore_layout(op: Builder, grouped: Value, like: Value) -> Value:
    return cast_like(op, op.Reshape(grouped, op.Shape(like), allowzero=1), like)


def _group_gates(op: Builder, gates: Value, streams: Value) -> Value:
    """As [..., branches, 1 or size]."""
    rank, gates = len(streams.known_shape()), cast_to_float32(op, gates)
    if len(gates.known_shape()) == rank:
        return gates
    branch_count = get_static_size(streams, -2)
    return op.Reshape(gates, [*[0] * (rank - 2), branch_count, get_static_size(gates, -1) // branch_count])


def _normalize_branches(op: Builder, node: Node, x: Value, scale: Value | None) -> Value:
    size = get_static_size(x, -1)
    normalized = op.RMSNormalization(x, np.ones(size, np.float32), epsilon=node.attrs.get("epsilon", 1e-5))
    return op.Mul(normalized, op.Reshape(cast_to_float32(op, scale), [-1, size])) if scale else normalized


def _import_branchwise_norm(op: Builder, node: Node) -> Value:
    normalized = _normalize_branches(op, node, _group_branches(op, node), node.optional(1))
    return _restore_layout(op, normalized, node.input(0))


def _import_pre_mix(op: Builder, node: Node) -> Value:
    streams = _group_branches(op, node)
    total = op.ReduceSum(op.Mul(streams, _group_gates(op, node.input(1), streams)), [-2], keepdims=0)
    return cast_like(op, op.Mul(total, node.attrs.get("reduction_scale", 1.0)), node.input(0))


def _import_post_mix(op: Builder, node: Node) -> Value:
    streams = _group_branches(op, node)
    block_output = op.Unsqueeze(cast_to_float32(op, node.input(1)), [-2])
    injected = op.Mul(_group_gates(op, node.input(2), streams), block_output)
    if matrix := node.optional(3):
        rank = len(streams.known_shape())
        transposed = op.Transpose(cast_to_float32(op, matrix), perm=[*range(rank - 2), rank - 1, rank - 2])
        streams = op.MatMul(transposed, streams)
    return _restore_layout(op, op.Add(streams, injected), node.input(0))


def _import_engram_gate(op: Builder, node: Node) -> list[Value]:
    key, query, value = (cast_to_float32(op, node.input(index)) for index in range(3))
    key, query = _normalize_branches(op, node, key, node.input(3)), _normalize_branches(op, node, query, node.input(4))
    score = op.Mul(op.ReduceSum(op.Mul(key, query), [-1]), get_static_size(key, -1) ** -0.5)
    gate = op.Sigmoid(op.Mul(op.Sign(score), op.Sqrt(op.Max(op.Abs(score), ENGRAM_MIN_MAGNITUDE))))
    gated = op.Mul(gate, op.Unsqueeze(value, [-2]))
    scale = node.optional(5)
    results = [gated, _normalize_branches(op, node, gated, scale)] if scale else [gated]
    return [cast_like(op, x, node.input(0)) for x in results]


OPERATORS = [
    declare_operator("BranchwiseRMSNorm", _import_branchwise_norm),
    declare_operator("EngramGate", _import_engram_gate),
    declare_operator("HyperConnectionPostMix", _import_post_mix),
    declare_operator("HyperConnectionPreMix", _import_pre_mix),
]
