"""FusedAttention(q, k, v, mask, limit, bias, keep, start) = softmax(scores) @ v, with

scores = where(keep, softcap(q @ k.T * scale) + bias, dropped) + where(start <= key <= limit, mask, fill)
"""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import Any, NamedTuple

from opweld import Builder, Node, Operator, Recipe, Value, dims, kernel, require
from opweld_native import attention

ATTRIBUTES = ("scale", "softcap", "fill", "dropped", "zero_rows")


class Inputs(NamedTuple):
    q: Value
    k: Value
    v: Value
    mask: Value | None = None
    limit: Value | None = None
    bias: Value | None = None
    keep: Value | None = None
    query_rows: Value | None = None
    key_rows: Value | None = None
    start: Value | None = None

    @classmethod
    def of(cls, node: Node) -> Inputs:
        return cls(node.input("q"), node.input("k"), node.input("v"), *map(node.optional, cls._fields[3:]))

    def get_score_shape(self) -> dims.Shape:
        """[batch, heads, queries, keys] before any mask is applied."""
        q, k = self.q.known_shape(), self.k.known_shape()
        heads = q[1] if _get_group_size(self.q, self.k) > 1 else dims.broadcast_dim(q[1], k[1])
        return dims.broadcast_dim(q[0], k[0]), heads, q[2], k[2]


class ZeroRows(IntEnum):
    """Which queries output zeros where the reference softmax outputs NaN."""

    NONE = 0
    ANY_NAN = 1
    NO_KEY = 2


def _get_group_size(q: Value, other: Value) -> int:
    heads, kv_heads = q.known_shape()[1], other.known_shape()[1]
    return heads // kv_heads if isinstance(heads, int) and isinstance(kv_heads, int) and 0 < kv_heads < heads else 1


def build_token_count(op: Builder, x: Value) -> Value:
    """The number of tokens in [batch, heads, tokens, size], as a scalar."""
    return op.Squeeze(op.Shape(x, start=2, end=3), [0])


def _repeat_heads(op: Builder, q: Value, x: Value) -> Value:
    heads, kv_heads = q.known_shape()[1], x.known_shape()[1]
    if heads == kv_heads or (1 in (heads, kv_heads) and _get_group_size(q, x) == 1):
        return x
    if isinstance(heads, int) and isinstance(kv_heads, int):
        return op.Gather(x, [head // _get_group_size(q, x) for head in range(heads)], axis=1)
    kv_head_count = op.Gather(op.Shape(x), 1)
    max_head_count = op.Max(op.Gather(op.Shape(q), 1), kv_head_count)
    return op.Gather(x, op.Div(op.Mul(op.Range(0, max_head_count, 1), kv_head_count), max_head_count), axis=1)


class Intermediates(NamedTuple):
    scaled: Value
    capped: Value
    masked: Value
    weights: Value
    result: Value


def decompose_attention(op: Builder, operands: Inputs, attrs: Mapping[str, Any]) -> Intermediates:
    require(
        not operands.query_rows and not operands.key_rows,
        "query_rows and key_rows must be absent to decompose attention",
    )
    keys = op.Transpose(_repeat_heads(op, operands.q, operands.k), perm=[0, 1, 3, 2])
    scores = scaled = op.Mul(op.MatMul(operands.q, keys), float(attrs.get("scale", 1)))
    if softcap := float(attrs.get("softcap", 0)):
        scores = op.Mul(op.Tanh(op.Div(scores, softcap)), softcap)
    capped = scores
    if operands.bias:
        scores = op.Add(scores, operands.bias)
    if operands.keep:
        scores = op.Where(operands.keep, scores, float(attrs["dropped"]))
    mask = operands.mask
    for compare, bound in ((op.LessOrEqual, operands.limit), (op.GreaterOrEqual, operands.start)):
        if bound:
            mask = op.Where(
                compare(op.Range(0, build_token_count(op, operands.k), 1), bound), mask or 0.0, float(attrs["fill"])
            )
    if mask:
        scores = op.Add(scores, mask)
    weights = op.Softmax(scores, axis=-1)
    if attrs.get("zero_rows") == ZeroRows.ANY_NAN:
        weights = op.Where(op.IsNaN(weights), 0.0, weights)
    elif attrs.get("zero_rows") == ZeroRows.NO_KEY:
        weights = op.Where(op.Equal(op.ReduceMax(scores, [-1]), -math.inf), 0.0, weights)
    return Intermediates(scaled, capped, scores, weights, op.MatMul(weights, _repeat_heads(op, operands.q, operands.v)))


def _infer_attention(node: Node) -> None:
    operands = Inputs.of(node)
    terms = [
        term.known_shape()
        for term in (operands.mask, operands.limit, operands.bias, operands.keep, operands.start)
        if term
    ]
    batch, heads, queries, _ = dims.broadcast_shapes(operands.get_score_shape(), *terms)
    v = operands.v.known_shape()
    heads = heads if _get_group_size(operands.q, operands.v) > 1 else dims.broadcast_dim(heads, v[1])
    node.output.dtype = operands.q.dtype
    node.output.shape = (dims.broadcast_dim(batch, v[0]), heads, queries, v[3])


INPUTS = ["q", "k", "v", *(f"{name}?" for name in Inputs._fields[3:])]
FUSED_ATTENTION = Operator(
    "FusedAttention",
    lambda op, node: decompose_attention(op, Inputs.of(node), node.attrs).result,
    _infer_attention,
    inputs=INPUTS,
    attributes=[f"{name}?" for name in ATTRIBUTES],
)


def build_recipe(node: Node, cache: attention.Cache | None = None) -> Recipe:
    operands, attrs = Inputs.of(node), dict(node.attrs)
    masks = attention.Masks(
        operands.mask,
        operands.limit,
        operands.bias,
        operands.keep,
        operands.start,
        attrs.pop("fill", None),
        attrs.pop("dropped", None),
    )
    return attention.attention(
        operands.q, operands.k, operands.v, masks, rows=(operands.query_rows, operands.key_rows), cache=cache, **attrs
    )


@kernel("FusedAttention", dtypes=["float32"], attributes=ATTRIBUTES)
def blocked_attention(node: Node) -> Recipe:
    return build_recipe(node)
