"""Attention, QAttention and MultiHeadAttention  ->  Softmax(q @ k.T * scale + masks) @ v, in standard operators"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from opweld import Builder, Node, Value, require
from opweld_microsoft_ops.cache import get_token_count
from opweld_microsoft_ops.mapping import (
    add_optional,
    cast_like,
    declare_operator,
    dequantize_accumulators,
    get_static_size,
    ignore_attributes,
)

MASK_FILTER_VALUE = -10000.0
ROTARY_BASE = 10000.0


def _split_qkv[Part: (Value, Value | None)](op: Builder, x: Part, sizes: Sequence[int]) -> Sequence[Part]:
    """Splits the last axis into its query, key and value slices. A scalar applies to all three."""
    if x is None or x.shape in ((), (1,)):
        return [x] * len(sizes)
    ends = list(itertools.accumulate(sizes))
    require(x.known_shape()[-1] == ends[-1], f"{x.name!r} has shape {x.shape}; expected {ends[-1]} columns")
    if x.constant is not None:
        return [Value.of(part) for part in np.split(x.constant, ends[:-1], -1)]
    return [op.Slice(x, [end - size], [end], [-1]) for size, end in zip(sizes, ends, strict=True)]


def _split_heads(op: Builder, node: Node, x: Value) -> Value:
    """[batch, tokens, hidden] -> [batch, heads, tokens, head_size]. An input of rank 4 has that layout already."""
    if x.rank == 4:
        return x
    head_count, hidden_size = node.attrs["num_heads"], get_static_size(x, -1)
    require(
        head_count > 0 and hidden_size % head_count == 0,
        f"num_heads is {head_count}; expected a divisor of the hidden size {hidden_size}",
    )
    return op.Transpose(op.Reshape(x, [0, 0, head_count, hidden_size // head_count]), perm=[0, 2, 1, 3])


def _compute_key_mask(op: Builder, mask: Value, q: Value, key_positions: Value, query_positions: Value) -> Value:
    rank = len(mask.known_shape())
    require(1 <= rank <= 4, f"the mask {mask.name!r} has rank {rank}; expected 1 to 4")
    if rank == 4:  # [batch, 1, max_length, max_length]
        return op.Greater(op.Gather(op.Gather(mask, query_positions, axis=2), key_positions, axis=3), np.int32(0))
    if rank > 1:
        return op.Unsqueeze(op.Greater(mask, np.int32(0)), [1, 2] if rank == 2 else [1])
    key_indices, bounds = cast_like(op, key_positions, mask), op.Reshape(mask, [-1, 1, 1, 1])
    batch = op.Shape(q, end=1)
    if mask.shape == q.known_shape()[:1]:
        return op.Less(key_indices, bounds)
    # The mask holds each sequence's end index, optionally followed by the start indices, which default to 0.
    starts = op.Slice(op.Concat(bounds, op.Sub(bounds, bounds), axis=0), batch, op.Add(batch, batch))
    starts = op.Where(op.Equal(op.Shape(mask), op.Add(batch, batch)), starts, np.int32(0))
    return op.And(op.Less(key_indices, op.Slice(bounds, [0], batch)), op.GreaterOrEqual(key_indices, starts))


class KeyValues(NamedTuple):
    k: Value  # past and new keys
    v: Value
    present: Sequence[Value]
    past_length: Value | None = None  # the number of cached tokens


def _append_to_past(
    op: Builder, new: Sequence[Value], past: Sequence[Value | None], past_length: Value | None
) -> KeyValues:
    """With `past_length`, the past is a fixed-capacity buffer that holds that many tokens."""
    past_count = sum(x is not None for x in past)
    require(
        all(past) or not (any(past) or past_length), f"expected both past_key and past_value; got {past_count} of them"
    )
    if not past[0]:
        return KeyValues(new[0], new[1], new)
    if not past_length:
        k, v = (op.Concat(cache, x, axis=2) for cache, x in zip(past, new, strict=True))
        return KeyValues(k, v, [k, v], get_token_count(op, past[0]))
    past_length = op.Reshape(op.Cast(past_length, to=TensorProto.INT64), [1])
    past_lengths = op.Expand(past_length, op.Shape(new[0], end=1))
    present = [op.UpdateCache(cache, x, past_lengths, 0) for cache, x in zip(past, new, strict=True)]
    k, v = (op.Slice(x, [0], op.Add(past_length, get_token_count(op, new[0])), [2]) for x in present)
    return KeyValues(k, v, present, op.Squeeze(past_length, [0]))


def _compute_positions(op: Builder, q: Value, past_length: Value | None) -> Value:
    return add_optional(op, op.Range(0, get_token_count(op, q), 1), past_length)


def _compute_attention(
    op: Builder, node: Node, q: Value, kv: KeyValues, mask: Value | None, bias: Value | None
) -> list[Value]:
    """Returns the attention output and the masked scores."""
    scale = node.attrs.get("scale") or 1 / math.sqrt(get_static_size(q, -1))
    scores = add_optional(op, op.Mul(op.MatMul(q, op.Transpose(kv.k, perm=[0, 1, 3, 2])), scale), bias)
    key_positions, query_positions = (
        op.Range(0, get_token_count(op, kv.k), 1),
        _compute_positions(op, q, kv.past_length),
    )
    additive_mask = zero = Value.of(np.zeros((), q.dtype))
    if mask is None:
        ignore_attributes(node, "mask_filter_value")
    else:
        lowest = float(np.finfo(np.float16).min) if q.dtype == "float16" else -math.inf
        fill = max(node.attrs.get("mask_filter_value", MASK_FILTER_VALUE), lowest)
        additive_mask = op.Where(_compute_key_mask(op, mask, q, key_positions, query_positions), zero, fill)
    if node.attrs.get("unidirectional"):
        # In ONNX Runtime the last query attends to every key, even if there are more keys than queries.
        is_last = op.Equal(_compute_positions(op, q, None), op.Sub(get_token_count(op, q), 1))
        limits = op.Unsqueeze(op.Where(is_last, np.iinfo(np.int64).max, query_positions), [1])
        additive_mask = op.Where(op.LessOrEqual(key_positions, limits), additive_mask, -math.inf)
    scores = scores if additive_mask is zero else op.Add(scores, additive_mask)
    output = op.Transpose(op.MatMul(op.Softmax(scores), kv.v), perm=[0, 2, 1, 3])
    return [op.Reshape(output, [0, 0, get_static_size(kv.v, 1) * get_static_size(kv.v, 3)]), scores]


def _apply_rotary(op: Builder, node: Node, x: Value, past_length: Value | None) -> Value:
    """Non-interleaved (GPT-NeoX) rotary embedding."""
    rotary_dim = node.attrs.get("rotary_embedding_dim") or get_static_size(x, -1)
    query_positions = op.Cast(op.Unsqueeze(_compute_positions(op, x, past_length), [1]), to=TensorProto.FLOAT)
    angles = op.Mul(query_positions, (ROTARY_BASE ** -(np.arange(0, rotary_dim, 2) / rotary_dim)).astype(np.float32))
    table_shape = op.Concat(op.Shape(x, end=1), [1, 1], axis=0)
    cos, sin = (op.Expand(cast_like(op, table, x), table_shape) for table in (op.Cos(angles), op.Sin(angles)))
    result = op.RotaryEmbedding(x, cos, sin, rotary_embedding_dim=rotary_dim)
    result.shape = x.shape
    return result


def _project_and_attend(
    op: Builder, node: Node, project: Callable[[Sequence[int]], list[Value]], mask: Value | None, past: Value | None,
    bias: Value | None = None, past_length: Value | None = None,
) -> list[Value]:  # fmt: skip
    """Attention over three projections of the input. `project` builds them from their hidden sizes."""
    shares_buffer = node.attrs.get("past_present_share_buffer") and past
    require(
        past_length or not shares_buffer,
        "past_present_share_buffer is 1, but the input past_sequence_length is missing",
    )
    sizes = node.attrs.get("qkv_hidden_sizes") or [get_static_size(node.input(1), 1) // 3] * 3
    pairs = zip(project(sizes), _split_qkv(op, node.optional(2), sizes), strict=True)
    q, k, v = (_split_heads(op, node, add_optional(op, *pair)) for pair in pairs)
    pasts, past_length = [past and op.Gather(past, index) for index in (0, 1)], past_length if shares_buffer else None
    if node.attrs.get("do_rotary"):
        position_offset = _append_to_past(op, [k, v], pasts, past_length).past_length
        q, k = (_apply_rotary(op, node, x, position_offset) for x in (q, k))
    else:
        ignore_attributes(node, "rotary_embedding_dim")
    kv = _append_to_past(op, [k, v], pasts, past_length)
    result, _ = _compute_attention(op, node, q, kv, mask, bias)
    return [result, op.Concat(*(op.Unsqueeze(x, [0]) for x in kv.present), axis=0)][: len(node.outputs)]


def _import_attention(op: Builder, node: Node) -> list[Value]:
    def project(sizes: Sequence[int]) -> list[Value]:
        return [op.MatMul(node.input(0), weights) for weights in _split_qkv(op, node.input(1), sizes)]

    return _project_and_attend(
        op, node, project, node.optional(3), node.optional(4), node.optional(5), node.optional(6)
    )


def _import_quantized_attention(op: Builder, node: Node) -> list[Value]:
    require(not node.attrs.get("do_rotary"), "do_rotary is 1; expected 0")  # ONNX Runtime's CPU kernel does not rotate

    def project(sizes: Sequence[int]) -> list[Value]:
        parts = zip(
            *(_split_qkv(op, value, sizes) for value in (node.input(1), node.input(4), node.optional(7))), strict=True
        )
        return [
            dequantize_accumulators(
                op, op.MatMulInteger(node.input(0), weights, node.optional(6), zeros), node.input(3), scales
            )
            for weights, scales, zeros in parts
        ]

    return _project_and_attend(op, node, project, node.optional(5), node.optional(8))


def _unpack_qkv(op: Builder, node: Node) -> list[Value]:
    """Returns the query, key and value. A packed input is [batch, tokens, heads, 2 or 3, head_size]."""
    qkv: list[Value] = []
    for x in filter(None, map(node.optional, range(3))):
        parts = [op.Gather(x, index, axis=3) for index in range(get_static_size(x, 3))] if x.rank == 5 else []
        qkv += [op.Reshape(part, [0, 0, get_static_size(x, 2) * get_static_size(x, 4)]) for part in parts] or [x]
    require(len(qkv) == 3, f"expected query, key and value, separate or packed; got {len(qkv)} of them")
    return qkv


def _reorder_beams(op: Builder, kv: KeyValues, indirection: Value) -> KeyValues:
    """`indirection`, [batch, beam_width, tokens], holds the index of the beam that cached each past token."""
    beam_width, key_indices = op.Gather(op.Shape(indirection), 1), op.Range(0, get_token_count(op, kv.k), 1)
    sequence_indices = op.Unsqueeze(op.Range(0, op.Gather(op.Shape(kv.k), 0), 1), [1])
    beam_indices = op.Cast(op.Gather(op.Flatten(indirection, axis=2), key_indices, axis=1), to=TensorProto.INT64)
    sources = op.Where(
        op.Less(key_indices, kv.past_length),
        op.Add(op.Sub(sequence_indices, op.Mod(sequence_indices, beam_width)), beam_indices),
        sequence_indices,
    )
    k, v = (op.GatherElements(x, op.Expand(op.Unsqueeze(sources, [1, 3]), op.Shape(x))) for x in (kv.k, kv.v))
    k.shape, v.shape = kv.k.shape, kv.v.shape
    return kv._replace(k=k, v=v)


def _import_multi_head_attention(op: Builder, node: Node) -> list[Value]:
    qkv = _unpack_qkv(op, node)
    sizes = [get_static_size(x, -1) * (get_static_size(x, 1) if x.rank == 4 else 1) for x in qkv]
    # A key or value of rank 4 comes from a cache, and already includes its bias.
    pairs = zip(qkv, _split_qkv(op, node.optional(3), sizes), strict=True)
    q, k, v = (_split_heads(op, node, x if x.rank == 4 else add_optional(op, x, bias)) for x, bias in pairs)
    past = [node.optional(6), node.optional(7)]
    past_length, indirection = node.optional(8), node.optional(9)  # both describe the past
    kv = _append_to_past(op, [k, v], past, past[0] and past_length)
    if kv.past_length and indirection:
        kv = _reorder_beams(op, kv, indirection)
    result, scores = _compute_attention(op, node, q, kv, node.optional(4), node.optional(5))
    return [result, *kv.present, scores][: len(node.outputs)]


OPERATORS = [
    declare_operator("Attention", _import_attention),
    declare_operator("QAttention", _import_quantized_attention),
    declare_operator("MultiHeadAttention", _import_multi_head_attention),
]
