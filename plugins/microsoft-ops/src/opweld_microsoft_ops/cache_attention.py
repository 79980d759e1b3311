"""KVCacheAttention: appends k and v to a KV cache, and attends to the keys in [start, limit].

keys    = UpdateCache(ShiftCache(past_k, shifts_before), k, past_lengths, length), and likewise the values
y       = softmax(concat(q @ dequantize(keys).T * scale + mask, sinks)) @ concat(dequantize(values), 0)
present = ShiftCache(keys, shifts_after, capacity)

As one step, it updates a bound cache in place, and reads and converts only the rows in [start, limit].
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from opweld import Builder, Decline, Node, Operator, Recipe, Value, dims, kernel
from opweld_microsoft_ops.cache import get_token_count
from opweld_microsoft_ops.quantized_cache import dequantize_cache
from opweld_native import attention

ATTRIBUTES = ("scale", "softcap", "score_stage")
# By score_stage (before or after the softmax), the qk_matmul_output_mode of ONNX's Attention.
SCORE_MODES = {1: 2, 2: 3}
_ZERO_FULLY_MASKED_ROWS = 2


class Operands(NamedTuple):
    q: Value
    k: Value
    v: Value
    past_k: Value
    past_v: Value
    past_lengths: Value  # [batch], after `shifts_before`
    length: Value
    limit: Value  # [batch, 1, queries or 1, 1], like `start`
    start: Value | None = None
    bias: Value | None = None  # with one column for each row of the updated cache, at least up to the limit
    sinks: Value | None = None  # [heads] or [1]
    k_scale: Value | None = None
    v_scale: Value | None = None
    shifts_before: Value | None = None
    shifts_after: Value | None = None
    capacity: Value | None = None

    @classmethod
    def from_node(cls, node: Node) -> Operands:
        return cls._make(map(node.optional, cls._fields))


def upcast_to_float32(op: Builder, x: Value) -> Value:
    """ONNX Runtime computes 16-bit floats in float32 too."""
    return op.Cast(x, to=TensorProto.FLOAT) if x.dtype in ("float16", "bfloat16") else x


def _pad_bias(op: Builder, bias: Value, operands: Operands) -> Value:
    """Pads to the capacity of the updated cache, without a dependency on the update, which therefore stays fusible."""
    pad_count = op.Sub(op.Max(get_token_count(op, operands.past_k), operands.length), op.Shape(bias, start=3))
    return op.Pad(bias, op.Concat([0] * 7, pad_count, axis=0))


def _append_sinks(op: Builder, q: Value, keys: Value, values: Value, mask: Value, sinks: Value) -> list[Value]:
    """Appends an attention sink: a zero key and value, whose additive mask is the sink's logit."""
    rows = op.Concat(op.Shape(q, end=3), [1], axis=0)
    mask = op.Where(mask, np.zeros(1, q.dtype), np.array(-np.inf, q.dtype)) if mask.dtype == "bool" else mask
    columns = [op.Expand(x, rows) for x in (mask, op.Reshape(sinks, [-1, 1, 1]))]
    return [*(op.Pad(x, [0, 0, 0, 0, 0, 0, 1, 0]) for x in (keys, values)), op.Concat(*columns, axis=3)]


def decompose_cache_attention(op: Builder, operands: Operands, attrs: Mapping[str, Any]) -> list[Value]:
    """Returns y and the present caches, then the scores if `attrs` has a score_stage."""
    q, pasts = operands.q, [operands.past_k, operands.past_v]
    if operands.shifts_before:
        pasts = [op.ShiftCache(past, operands.shifts_before, get_token_count(op, past)) for past in pasts]
    caches = [
        op.UpdateCache(past, new, operands.past_lengths, operands.length)
        for past, new in zip(pasts, (operands.k, operands.v), strict=True)
    ]
    key_indices = op.Range(0, get_token_count(op, caches[0]), 1)
    mask = in_bounds = op.LessOrEqual(key_indices, operands.limit)
    if operands.start:
        mask = in_bounds = op.And(in_bounds, op.GreaterOrEqual(key_indices, operands.start))
    if operands.bias:
        bias = _pad_bias(op, operands.bias, operands)
        bias.shape = (*operands.bias.known_shape()[:3], caches[0].known_shape()[2])
        mask = op.Where(in_bounds, bias, -math.inf)
    if not isinstance(head_size := q.known_shape()[3], int):
        raise Decline(f"q must have a static head size; got {head_size}")
    keys, values = (
        upcast_to_float32(op, dequantize_cache(op, cache, scales, head_size))
        for cache, scales in zip(caches, (operands.k_scale, operands.v_scale), strict=True)
    )
    if operands.sinks:
        keys, values, mask = _append_sinks(op, q, keys, values, mask, operands.sinks)
    has_scores = "score_stage" in attrs
    attrs = {**attrs, "score_stage": None, "qk_matmul_output_mode": SCORE_MODES.get(attrs.get("score_stage", 0))}
    y, *extra_outputs = op.node("Attention", [q, keys, values, mask], attrs, 4 if has_scores else 1).outputs
    y.shape = q.shape
    if operands.shifts_after:
        caches = [op.ShiftCache(cache, operands.shifts_after, operands.capacity) for cache in caches]
    if not has_scores:
        return [y, *caches]
    scores = op.Slice(extra_outputs[-1], [0], op.Shape(caches[0], start=2, end=3), [3])  # without the sink
    return [y, *caches, op.Slice(op.Where(in_bounds, scores, 0.0), [0], op.Unsqueeze(operands.length, [0]), [3])]


def _infer_outputs(node: Node) -> None:
    operands, capacity = Operands.from_node(node), dims.make_unknown()
    node.output.dtype, node.output.shape = operands.q.dtype, operands.q.shape
    for present, new in zip(node.outputs[1:3], (operands.k, operands.v), strict=True):
        batch, heads, _, size = new.known_shape()
        present.dtype, present.shape = new.dtype, (batch, heads, capacity, size)
    for scores in node.outputs[3:]:
        scores.dtype, scores.shape = operands.q.dtype, (*operands.q.known_shape()[:3], dims.make_unknown())


OPERATOR = Operator(
    "KVCacheAttention",
    lambda op, node: decompose_cache_attention(op, Operands.from_node(node), node.attrs),
    _infer_outputs,
    inputs=[f"{name}?" if name in Operands._field_defaults else name for name in Operands._fields],
    attributes=["scale", "softcap", "score_stage?"],
)


@kernel("KVCacheAttention", attributes=ATTRIBUTES)
def kv_cache_attention(node: Node) -> Recipe:
    operands = Operands.from_node(node)
    cache = attention.Cache(
        operands.past_k,
        operands.past_v,
        operands.past_lengths,
        operands.length,
        operands.k_scale,
        operands.v_scale,
        operands.shifts_before,
        operands.shifts_after,
        operands.capacity,
    )
    return attention.attention(
        operands.q,
        operands.k,
        operands.v,
        attention.Masks(operands.bias, operands.limit, start=operands.start, fill=-math.inf),
        zero_rows=_ZERO_FULLY_MASKED_ROWS,
        cache=cache,
        sinks=operands.sinks,
        **node.attrs,
    )
