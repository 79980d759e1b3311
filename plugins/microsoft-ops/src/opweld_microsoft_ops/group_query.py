"""GroupQueryAttention  ->  Attention(rotated q, UpdateCache(past_k, rotated k), UpdateCache(past_v, v))

With sinks, a bias, a sliding-window cache, an output of scores, or a cache that is not float32, these are one
KVCacheAttention. The rotation, and ONNX Runtime's RotaryEmbedding, become ONNX's RotaryEmbedding.
"""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from opweld import Builder, Decline, Node, Value, dims, require
from opweld_microsoft_ops.cache import get_token_count
from opweld_microsoft_ops.cache_attention import SCORE_MODES, Operands, decompose_cache_attention, upcast_to_float32
from opweld_microsoft_ops.mapping import cast_like, declare_operator, ignore_attributes
from opweld_microsoft_ops.quantized_cache import get_cache_dtype, get_cache_scales, quantize_cache
from opweld_microsoft_ops.token_bounds import reshape_as_int64

SCORES_OUTPUT = 3


class Inputs(NamedTuple):
    q: Value
    k: Value | None
    v: Value | None
    past_k: Value | None
    past_v: Value | None
    seqlens_k: Value  # each sequence's total length minus 1
    total_length: Value
    cos: Value | None = None
    sin: Value | None = None
    positions: Value | None = None
    bias: Value | None = None
    sinks: Value | None = None
    k_scale: Value | None = None
    v_scale: Value | None = None
    q_norm: Value | None = None
    k_norm: Value | None = None
    query_counts: Value | None = None

    @classmethod
    def from_node(cls, node: Node) -> Inputs:
        k, v, past_k, past_v = map(node.optional, range(1, 5))
        optional = map(node.optional, range(7, len(cls._fields)))
        return cls(node.input(0), k, v, past_k, past_v, node.input(5), node.input(6), *optional)


def _get_head_size(node: Node) -> int:
    heads, kv_heads = node.attrs.get("num_heads", 0), node.attrs.get("kv_num_heads", 0)
    require(
        0 < kv_heads <= heads and heads % kv_heads == 0,
        f"num_heads is {heads}; expected a positive multiple of kv_num_heads, which is {kv_heads}",
    )
    shape = node.input(0).known_shape()
    require(len(shape) == 3, f"the query has rank {len(shape)}; expected 3")
    head_size = dims.divide_exactly(shape[2], heads if node.optional(1) else heads + 2 * kv_heads)
    if not isinstance(head_size, int) or head_size == 0:
        raise Decline(f"the query's hidden size is {shape[2]}; expected a static positive multiple of its head count")
    return head_size


def _split_heads(op: Builder, node: Node, inputs: Inputs) -> list[Value]:
    head_size, head_counts = _get_head_size(node), [node.attrs["num_heads"], *[node.attrs["kv_num_heads"]] * 2]

    def to_head_major(x: Value, heads: int) -> Value:
        return op.Transpose(op.Reshape(x, [0, 0, heads, head_size]), perm=[0, 2, 1, 3])

    require(bool(inputs.k) == bool(inputs.v), "expected both key and value, or neither; got only one")
    if inputs.k and inputs.v:
        return [to_head_major(x, heads) for x, heads in zip((inputs.q, inputs.k, inputs.v), head_counts, strict=True)]
    return list(op.node("Split", [to_head_major(inputs.q, sum(head_counts)), head_counts], {"axis": 1}, 3).outputs)


def apply_rotary(op: Builder, x: Value, cos: Value, sin: Value, positions: Value | None, **attrs: int) -> Value:
    """The width of `cos` sets the rotary dimension. Without `positions`, `cos` and `sin` have one row per token."""
    pair_count = cos.known_shape()[-1]
    require(
        cos.rank == (2 if positions else 3) and isinstance(pair_count, int),
        f"cos_cache has shape {cos.shape}; expected a matrix with a static width",
    )
    operands = [upcast_to_float32(op, item) for item in (x, cos, sin)]
    result = op.RotaryEmbedding(*operands, positions, **{"rotary_embedding_dim": 2 * pair_count} | attrs)
    result.shape = x.shape
    return cast_like(op, result, x)


def _normalize_and_rotate(op: Builder, node: Node, inputs: Inputs, x: Value, name: str, positions: Value) -> Value:
    """Applies RMSNorm and the rotary embedding. `name` is "q" or "k", the attribute prefix."""
    attrs = node.attrs
    if scale := inputs.q_norm if name == "q" else inputs.k_norm:
        x = op.RMSNormalization(x, scale, epsilon=attrs.get(f"{name}_norm_epsilon", attrs.get("qk_norm_epsilon", 1e-6)))
    else:
        ignore_attributes(node, f"{name}_norm_epsilon", "qk_norm_epsilon")
    if not attrs.get("do_rotary"):
        ignore_attributes(node, "rotary_interleaved")
        return x
    if not inputs.cos or not inputs.sin:
        raise Decline("do_rotary is 1, but cos_cache or sin_cache is missing")
    require(
        dims.is_nonnegative(x.known_shape()[3] - 2 * inputs.cos.known_shape()[-1]),
        f"cos_cache has shape {inputs.cos.shape}; expected a width of at most {x.known_shape()[3]} / 2",
    )
    if x.known_shape()[2] != inputs.q.known_shape()[1]:  # a layer that shares a KV cache has no new keys
        positions = op.Slice(positions, [0], op.Shape(x, start=2, end=3), [1])
    return apply_rotary(op, x, inputs.cos, inputs.sin, positions, interleaved=attrs.get("rotary_interleaved", 0))


def _count_evicted_tokens(op: Builder, token_count: Value, capacity: Value, window: int) -> Value:
    """The number of tokens that a sliding-window cache has evicted. A full cache retains one window."""
    stride = op.Sub(capacity, window - 1)
    return op.Mul(op.Div(op.Add(op.Max(op.Sub(token_count, capacity), 0), op.Sub(stride, 1)), stride), stride)


def _align_bias(op: Builder, bias: Value, limit: Value, evicted: Value) -> Value:
    """The bias with one column for each row of a sliding-window cache, up to the largest limit."""
    offsets = op.Unsqueeze(evicted, [1, 3])
    bias = op.Expand(bias, op.Shape(offsets))
    rows = op.Range(0, op.Add(op.Max(op.ReduceMax(limit, keepdims=0), 0), 1), 1)
    columns = op.Min(op.Add(offsets, rows), op.Sub(op.Shape(bias, start=3), 1))
    return op.GatherElements(bias, op.Expand(columns, op.Concat(op.Shape(bias, end=3), [1], axis=0)), axis=3)


def _convert_lowest_to_masked(op: Builder, node: Node, inputs: Inputs, bias: Value) -> Value:
    """ONNX Runtime's tiled kernel treats a bias of the lowest float32 as -inf, so a row with no other key is zero.

    Its other kernel, which serves the cases that are excluded here, averages the values for such a row.
    """
    attrs = node.attrs
    has_sinks = attrs.get("smooth_softmax") == 1 or inputs.sinks
    if bias.dtype != "float32" or not attrs.get("causal", 1) or attrs.get("softcap") or has_sinks:
        return bias
    if node.is_output_used(SCORES_OUTPUT):
        return bias
    lowest = float(np.finfo(np.float32).min)
    threshold = op.Where(
        op.Greater(reshape_as_int64(op, inputs.total_length, []), 1), np.float32(lowest), np.float32(-np.inf)
    )
    return op.Where(op.LessOrEqual(bias, threshold), -math.inf, bias)


def _slide_window(op: Builder, operands: Operands, total_lengths: Value, window: int) -> tuple[Operands, Value]:
    """Converts token indices to rows of a sliding-window cache. Also returns the token index of row 0, [batch, 1]."""
    capacity = op.Max(get_token_count(op, operands.past_k), window)  # the first step may have an empty past
    past_lengths = op.Unsqueeze(operands.past_lengths, [1])
    evicted, evicted_after = (_count_evicted_tokens(op, x, capacity, window) for x in (past_lengths, total_lengths))
    # Tokens that no query attends to are evicted before the append, so that a full cache is updated in place.
    first_starts = op.Sub(op.Reshape(op.ReduceMin(operands.limit, [2]), [-1, 1]), window - 1)
    offsets = op.Max(op.Min(evicted_after, first_starts, past_lengths), evicted)
    past_lengths = op.Reshape(op.Sub(past_lengths, offsets), [-1])
    return operands._replace(
        past_lengths=past_lengths,
        length=op.Max(op.Add(op.ReduceMax(past_lengths, keepdims=0), get_token_count(op, operands.k)), capacity),
        limit=op.Sub(operands.limit, op.Unsqueeze(offsets, [1, 3])),
        shifts_before=op.Reshape(op.Sub(offsets, evicted), [-1]),
        shifts_after=op.Reshape(op.Sub(evicted_after, offsets), [-1]),
        capacity=capacity,
    ), offsets


def _import_group_query_attention(op: Builder, node: Node) -> list[Value]:
    inputs, attrs = Inputs.from_node(node), node.attrs
    score_stage = attrs.get("qk_output", 0)
    require(score_stage in (0, *SCORE_MODES), f"qk_output is {score_stage}; expected 0, 1 or 2")
    require(
        bool(inputs.past_k) == bool(inputs.past_v), "expected both past_key and past_value, or neither; got only one"
    )
    q, k, v = _split_heads(op, node, inputs)
    query_length, new_key_count = get_token_count(op, q), get_token_count(op, k)
    bounds_inputs = [inputs.seqlens_k, query_length, new_key_count, inputs.query_counts]
    token_indices, past_lengths, limit = op.node(
        "TokenBounds", bounds_inputs, {"causal": attrs.get("causal", 1)}, 3
    ).outputs
    positions, length = token_indices, reshape_as_int64(op, inputs.total_length, [])
    if inputs.positions:
        positions = reshape_as_int64(op, inputs.positions, [0, -1])
    if (
        inputs.positions and not inputs.query_counts
    ):  # a first prompt uses consecutive positions from position_ids[0, 0]
        consecutive = op.Add(op.Slice(positions, [0, 0], [1, 1]), token_indices)
        positions = op.Where(op.Equal(length, query_length), consecutive, positions)
    q, k = (
        _normalize_and_rotate(op, node, inputs, q, "q", positions),
        _normalize_and_rotate(op, node, inputs, k, "k", positions),
    )

    head_size, bits = _get_head_size(node), attrs.get("kv_cache_bit_width", 0)
    k_scale = get_cache_scales(op, node, "k", inputs.k_scale, head_size)
    v_scale = get_cache_scales(op, node, "v", inputs.v_scale, head_size)
    k, v = quantize_cache(op, k, k_scale, bits, head_size), quantize_cache(op, v, v_scale, bits, head_size)
    past_k, past_v = (past or op.Slice(x, [0], [0], [2]) for past, x in ((inputs.past_k, k), (inputs.past_v, v)))
    operands = Operands(
        upcast_to_float32(op, q), k, v, past_k, past_v, past_lengths, length, limit, k_scale=k_scale, v_scale=v_scale
    )

    window, evicted = attrs.get("local_window_size", -1), None
    if attrs.get("sliding_window_cache"):
        require(window > 0 and inputs.past_k, "sliding_window_cache requires a positive local_window_size and past_key")
        require(not score_stage, "qk_output is not supported with sliding_window_cache")
        total_lengths = op.Add(reshape_as_int64(op, inputs.seqlens_k, [-1, 1]), 1)
        operands, evicted = _slide_window(op, operands, total_lengths, window)
    if window >= 0:
        operands = operands._replace(start=op.Sub(operands.limit, window - 1))
    if inputs.bias:
        bias = upcast_to_float32(op, _convert_lowest_to_masked(op, node, inputs, inputs.bias))
        operands = operands._replace(bias=_align_bias(op, bias, operands.limit, evicted) if evicted else bias)
    if attrs.get("smooth_softmax") == 1 or inputs.sinks:
        sinks = inputs.sinks or Value.of(np.zeros(1, q.dtype))
        operands = operands._replace(sinks=op.Reshape(upcast_to_float32(op, sinks), [-1]))

    attention_attrs = {"scale": attrs.get("scale") or head_size**-0.5, "softcap": max(attrs.get("softcap", 0.0), 0.0)}
    if score_stage and node.is_output_used(SCORES_OUTPUT):
        outputs = list(op.node("KVCacheAttention", operands, attention_attrs | {"score_stage": score_stage}, 4).outputs)
    elif operands.sinks or operands.bias or operands.shifts_after or k.dtype != "float32":
        outputs = list(op.node("KVCacheAttention", operands, attention_attrs, 3).outputs)
    else:  # other plugins optimize this form further
        outputs = decompose_cache_attention(op, operands, attention_attrs)
    y, keys, values, *scores = outputs
    y = op.Reshape(op.Transpose(cast_like(op, y, q), perm=[0, 2, 1, 3]), [0, 0, attrs["num_heads"] * head_size])
    return [y, keys, values, *(cast_like(op, x, q) for x in scores)]


def _infer_outputs(node: Node) -> None:
    """The caches get their shapes from the definition, so that they share a symbolic length with the mask."""
    q = node.input(0)
    for output in node.outputs:
        output.dtype = q.dtype
    for output in node.outputs[1:3]:
        output.dtype = get_cache_dtype(node)
    with contextlib.suppress(Decline):  # the definition reports the error
        head_size = _get_head_size(node)
        node.output.shape = (*q.known_shape()[:2], node.attrs["num_heads"] * head_size)


OPERATORS = [declare_operator("GroupQueryAttention", _import_group_query_attention, _infer_outputs)]
