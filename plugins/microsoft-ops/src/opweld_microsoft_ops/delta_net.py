"""GatedDeltaNet  ->  ONNX's LinearAttention, with the gates and the L2 normalization in front of it"""

from collections.abc import Callable
from typing import NamedTuple

from onnx import TensorProto

from opweld import Builder, Decline, Node, Value, require
from opweld_microsoft_ops.mapping import cast_like, cast_to_float32, declare_operator, get_static_size

L2_EPSILON = 1e-12
UPDATE_RULES = ("linear", "gated", "delta", "gated_delta")


class _Batching(NamedTuple):
    """Converts between the node's token axes and [batch, tokens]. One axis of features follows them."""

    pack: Callable[[Value], Value]
    unpack: Callable[[Value], Value]


def _split_qkv(op: Builder, node: Node) -> list[Value]:
    """The queries, keys and values in float32, as [..., heads, size]."""
    query, key, value, state = node.input(0), node.optional(1), node.optional(2), node.optional(6)
    if key and value:
        return [cast_to_float32(op, x) for x in (query, key, value)]
    if key or value or not state:
        raise Decline("expected both key and value, or a packed query with initial_state")
    head_count, value_size, key_size = (get_static_size(state, axis) for axis in (1, 2, 3))
    value_width = head_count * value_size
    key_head_count, remainder = divmod(get_static_size(query, -1) - value_width, 2 * key_size)
    require(
        key_head_count > 0 and not remainder,
        f"the packed query has shape {query.shape}; expected a width of {value_width} + n * {2 * key_size}, n > 0",
    )
    widths = [key_head_count * key_size] * 2 + [value_width]
    parts = op.node("Split", [cast_to_float32(op, query), widths], {"axis": -1}, 3).outputs
    shapes = [(key_head_count, key_size)] * 2 + [(head_count, value_size)]
    token_axes = [0] * (len(query.known_shape()) - 1)
    return [op.Reshape(x, [*token_axes, *shape]) for x, shape in zip(parts, shapes, strict=True)]


def _create_batching(op: Builder, node: Node, query: Value) -> _Batching:
    offsets, state = node.optional(3), node.optional(6)
    if query.rank == 4:
        require(not offsets, "cu_seqlens requires a query of rank 3; got rank 4")
        return _Batching(lambda x: x, lambda x: x)
    if offsets:
        return _create_ragged_batching(op, op.Cast(offsets, to=TensorProto.INT64), query)
    if not state:
        raise Decline("a query of rank 3 requires cu_seqlens or initial_state")
    batch_size = op.Shape(state, end=1)
    token_axes = op.Concat(batch_size, op.Div(op.Shape(query, end=1), batch_size), axis=0)
    return _Batching(
        lambda x: op.Reshape(x, op.Concat(token_axes, op.Shape(x, start=1), axis=0), allowzero=1),
        lambda x: op.Flatten(x, axis=2),
    )


def _create_ragged_batching(op: Builder, offsets: Value, query: Value) -> _Batching:
    """Pads each sequence with zeros. A zero key with a zero log-decay leaves the state unchanged."""
    starts, ends = op.Slice(offsets, [0], [-1]), op.Slice(offsets, [1], op.Shape(offsets))
    token_count, max_length = op.Gather(op.Shape(query), 0), op.ReduceMax(op.Sub(ends, starts), keepdims=0)
    indices = op.Add(op.Unsqueeze(starts, [1]), op.Range(0, max_length, 1))
    indices = op.Where(op.Less(indices, op.Unsqueeze(ends, [1])), indices, token_count)
    tokens = op.Range(0, token_count, 1)
    is_past_end = op.GreaterOrEqual(op.Unsqueeze(tokens, [1]), ends)
    sequences = op.ReduceSum(op.Cast(is_past_end, to=TensorProto.INT64), [1], keepdims=0)
    padded_rows = op.Add(op.Mul(sequences, max_length), op.Sub(tokens, op.Gather(starts, sequences)))
    return _Batching(
        lambda x: op.Gather(op.Pad(x, [0, 0, 1, 0]), indices),
        lambda x: op.Gather(op.Flatten(x, axis=2), padded_rows),
    )


def _compute_decay(op: Builder, node: Node, token_rank: int, head_count: int) -> Value | None:
    """The log-decay, as [..., heads, 1 or key size]."""
    activation, lower_bound = node.attrs.get("gate_activation", "none"), node.attrs.get("gate_lower_bound", -5.0)
    require(
        activation in ("none", "softplus", "qwen", "sigmoid", "kda"),
        f"gate_activation is {activation!r}; expected 'none', 'softplus' or 'sigmoid'",
    )
    decay, a_log, bias = node.optional(4), node.optional(7), node.optional(8)
    if decay is None:
        return None
    decay = cast_to_float32(op, decay)
    decay = op.Unsqueeze(decay, [-1]) if len(decay.known_shape()) == token_rank + 1 else decay
    if activation == "none":
        return decay
    if not a_log or not bias:
        raise Decline(f"gate_activation {activation!r} requires a_log and dt_bias")
    rate, shifted = op.Exp(op.Reshape(a_log, [head_count, 1])), op.Add(decay, op.Reshape(bias, [head_count, -1]))
    if activation in ("sigmoid", "kda"):
        return op.Mul(op.Sigmoid(op.Mul(shifted, rate)), lower_bound)
    return op.Mul(op.Softplus(shifted), op.Neg(rate))


def _compute_beta(op: Builder, node: Node) -> Value | None:
    activation, beta = node.attrs.get("beta_activation", "none"), node.optional(5)
    require(activation in ("none", "sigmoid"), f"beta_activation is {activation!r}; expected 'none' or 'sigmoid'")
    beta = beta and cast_to_float32(op, beta)
    return op.Sigmoid(beta) if beta and activation == "sigmoid" else beta


def _import_gated_delta_net(op: Builder, node: Node) -> list[Value]:
    require(
        not node.attrs.get("state_update_capacity"),
        f"state_update_capacity is {node.attrs.get('state_update_capacity')}; expected 0",
    )
    node.optional(10)  # state_update_active has no effect without a capacity
    rule = node.attrs.get("update_rule", "gated_delta")
    require(rule in UPDATE_RULES, f"update_rule is {rule!r}; expected one of {UPDATE_RULES}")
    query, key, value = _split_qkv(op, node)
    require(query.rank in (3, 4), f"the query has rank {query.rank}; expected 3 or 4")
    token_rank, batching = len(query.known_shape()) - 2, _create_batching(op, node, query)
    query_heads, key_heads, value_heads = (get_static_size(x, -2) for x in (query, key, value))
    require(
        query_heads == key_heads and value_heads % key_heads == 0,
        f"the query, key and value have {query_heads}, {key_heads} and {value_heads} heads; expected n, n and k * n",
    )
    if node.attrs.get("qk_l2_norm"):
        query, key = (op.Div(x, op.Sqrt(op.Add(op.ReduceSumSquare(x, [-1]), L2_EPSILON))) for x in (query, key))

    def flatten_heads(x: Value) -> Value:
        width = op.ReduceProd(op.Shape(x, start=token_rank))
        return batching.pack(op.Reshape(x, op.Concat([0] * token_rank, width, axis=0)))

    decay, beta, state = _compute_decay(op, node, token_rank, value_heads), _compute_beta(op, node), node.optional(6)
    require(decay or "gated" not in rule, f"update_rule {rule!r} requires decay")
    require(beta or "delta" not in rule, f"update_rule {rule!r} requires beta")
    inputs = [
        *map(flatten_heads, (query, key, value)),
        state and op.Transpose(state, perm=[0, 1, 3, 2]),
        flatten_heads(decay) if decay and "gated" in rule else None,
        flatten_heads(beta) if beta and "delta" in rule else None,
    ]
    attrs = {"q_num_heads": query_heads, "kv_num_heads": key_heads, "v_num_heads": value_heads, "update_rule": rule}
    output, state = op.node("LinearAttention", inputs, attrs | {"scale": node.attrs.get("scale")}, 2).outputs
    output = op.Reshape(batching.unpack(output), op.Shape(value), allowzero=1)
    state = op.Transpose(state, perm=[0, 1, 3, 2])
    empty_updates = op.ConstantOfShape(op.Concat(op.Shape(state, end=1), [0], axis=0))
    return [cast_like(op, output, node.input(0)), state, empty_updates]


OPERATORS = [declare_operator("GatedDeltaNet", _import_gated_delta_net)]
