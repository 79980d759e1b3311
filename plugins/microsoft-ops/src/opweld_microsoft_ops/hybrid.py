"""The recurrent layers of hybrid language models, such as Qwen3.5 and LFM2, and their gates."""

from opweld import Builder, Decline, Node, Value, dims, require
from opweld_microsoft_ops.mapping import cast_like, cast_to_float32, declare_operator

NON_CPU_ATTRIBUTES = """state_window state_length state_update_capacity input_channels input_channel_offset""".split()


def _check_state_attributes(node: Node) -> None:
    for name in NON_CPU_ATTRIBUTES:
        require(not node.attrs.get(name), f"{name} is {node.attrs.get(name)}; expected 0")


def _import_causal_conv(op: Builder, node: Node) -> list[Value]:
    _check_state_attributes(node)
    ndim, rank = node.attrs.get("ndim", 1), node.input(0).rank
    require(ndim == 1 and rank == 3, f"ndim is {ndim} and the input has rank {rank}; expected 1 and 3")
    is_channels_last = node.attrs.get("channels_last", 0)
    layout = node.attrs.get("state_channels_last", -1)
    require(layout in (-1, is_channels_last), f"state_channels_last is {layout}; expected -1 or {is_channels_last}")

    def convert_layout(x: Value) -> Value:
        return op.Transpose(x, perm=[0, 2, 1]) if is_channels_last else x

    past, attrs = node.optional(3), {name: node.attrs.get(name) for name in ("activation", "dilation")}
    inputs = [convert_layout(node.input(0)), node.input(1), node.optional(2), past and convert_layout(past)]
    return [*map(convert_layout, op.node("CausalConvWithState", inputs, attrs, 2).outputs)][: len(node.outputs)]


def _import_linear_attention(op: Builder, node: Node) -> list[Value]:
    """In this domain, kv_num_heads is the value head count, and the key may have fewer heads."""
    _check_state_attributes(node)
    query_heads, value_heads = (node.attrs.get(name, 0) for name in ("q_num_heads", "kv_num_heads"))
    require(
        min(query_heads, value_heads) > 0,
        f"q_num_heads and kv_num_heads must be positive; got {query_heads} and {value_heads}",
    )
    query, key = node.input(0), node.input(1)
    head_size = dims.divide_exactly(query.known_shape()[-1], query_heads)
    key_heads = head_size and dims.divide_exactly(key.known_shape()[-1], head_size)
    if not isinstance(head_size, int) or not isinstance(key_heads, int) or not key_heads:
        raise Decline(f"query and key have shapes {query.shape} and {key.shape}; expected one static head size")
    require(
        value_heads % key_heads == 0 and max(query_heads, value_heads) % min(query_heads, value_heads) == 0,
        f"query, key and value have {query_heads}, {key_heads} and {value_heads} heads; expected the key count to "
        "divide the value count, and one of the query and value counts to divide the other",
    )

    def repeat_heads(x: Value, head_count: int) -> Value:
        if head_count >= value_heads:
            return x
        copies = op.Expand(op.Reshape(x, [0, 0, head_count, 1, head_size]), [value_heads // head_count, 1])
        return op.Reshape(copies, [0, 0, value_heads * head_size])

    attrs = {name: node.attrs.get(name) for name in ("scale", "update_rule")}
    if query_heads == key_heads:
        attrs |= {"q_num_heads": query_heads, "kv_num_heads": key_heads, "v_num_heads": value_heads}
    else:
        query, key = repeat_heads(query, query_heads), repeat_heads(key, key_heads)
        attrs |= {"q_num_heads": max(query_heads, value_heads), "kv_num_heads": value_heads}
    rule, decay, beta = attrs["update_rule"] or "gated_delta", node.optional(4), node.optional(5)
    gates = [decay if "gated" in rule else None, beta if "delta" in rule else None]
    inputs = [query, key, node.input(2), node.optional(3), *gates]
    return list(op.node("LinearAttention", inputs, attrs, min(len(node.outputs), 2)).outputs)


def _import_attention_gate(op: Builder, node: Node) -> list[Value]:
    x = node.input(0)
    decay = cast_like(op, op.Mul(op.Softplus(op.Add(cast_to_float32(op, x), node.input(1))), node.input(2)), x)
    beta = node.input(3) if len(node.outputs) > 1 else node.optional(3)
    return [decay, op.Sigmoid(beta)] if beta else [decay]


def _import_gated_norm(op: Builder, node: Node) -> Value:
    x, scale, gate = (cast_to_float32(op, node.input(index)) for index in range(3))
    activation, head_size = node.attrs.get("activation", "silu"), scale.known_shape()[-1]
    require(
        activation in ("silu", "swish", "sigmoid"),
        f"activation is {activation!r}; expected 'silu', 'swish' or 'sigmoid'",
    )
    head_count = dims.divide_exactly(x.known_shape()[-1], head_size)
    require(
        isinstance(head_count, int) and isinstance(head_size, int),
        f"the input has shape {x.shape}; expected a static multiple of the scale's size {head_size} as its width",
    )
    leading_axes = [0] * (len(x.known_shape()) - 1)
    normalized = op.RMSNormalization(
        op.Reshape(x, [*leading_axes, head_count, head_size]), scale, epsilon=node.attrs.get("epsilon", 1e-5)
    )
    activated = op.Sigmoid(gate) if activation == "sigmoid" else op.Swish(gate)
    return cast_like(op, op.Mul(op.Reshape(normalized, [*leading_axes, x.known_shape()[-1]]), activated), node.input(0))


def _import_gated_add(op: Builder, node: Node) -> Value:
    require(not node.optional(3), "the input gate_weight is not supported; expected 3 inputs")
    return op.Add(node.input(0), op.Mul(node.input(1), node.input(2)))


def _import_scaled_silu(op: Builder, node: Node) -> Value:
    x, scale, alpha = node.input(0), node.optional(1), node.attrs.get("alpha", 1.0)
    return op.Swish(op.Mul(x, op.Reshape(cast_like(op, scale, x), []) if scale else alpha))


OPERATORS = [
    declare_operator("CausalConvWithState", _import_causal_conv),
    declare_operator("GatedAdd", _import_gated_add),
    declare_operator("GatedRMSNorm", _import_gated_norm),
    declare_operator("LinearAttention", _import_linear_attention),
    declare_operator("LinearAttentionGate", _import_attention_gate),
    declare_operator("ScaledSiLU", _import_scaled_silu),
]
