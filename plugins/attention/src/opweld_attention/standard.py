"""ONNX's Attention  ->  FusedAttention, with explicit nodes that split the heads and concatenate the cache

If its scores are an output, it is decomposed into MatMul and Softmax instead.
"""

import functools
import math

from opweld import Builder, Node, Value, dims, require, rule
from opweld_attention.operator import Inputs, ZeroRows, build_token_count, decompose_attention

FLOAT, DOUBLE = 1, 11


def _split_heads(op: Builder, x: Value, heads: int | None) -> Value:
    shape = x.known_shape()
    if len(shape) == 4:
        return x
    require(
        len(shape) == 3 and heads and heads > 0,
        f"expected rank 4, or rank 3 with a head count; got rank {len(shape)} and head count {heads}",
    )
    head_size = dims.divide_exactly(shape[2], heads or 1)
    return op.Transpose(
        op.Reshape(x, [0, 0, heads, head_size if isinstance(head_size, int) else -1]), perm=[0, 2, 1, 3]
    )


def _to_additive_mask(op: Builder, mask: Value, k: Value, parts: list[Value]) -> Value:
    """k is the concatenation of `parts`. Reading its length from them leaves that Concat fusible."""
    shape = mask.known_shape()
    require(1 <= len(shape) <= 4, f"attn_mask must have rank 1 to 4; got {len(shape)}")
    require(mask.dtype in ("bool", "float32"), f"attn_mask must be bool or float32; got {mask.dtype}")
    if mask.dtype == "bool":
        mask = op.Where(mask, 0.0, -math.inf)
    if shape[-1] == k.known_shape()[2]:
        return mask
    pad_count = op.Max(
        op.Sub(functools.reduce(op.Add, [build_token_count(op, x) for x in parts]), op.Shape(mask, start=-1)), [0]
    )
    padded = op.Pad(mask, op.Concat([0] * (2 * len(shape) - 1), pad_count, axis=0), -math.inf)
    padded.shape = (*shape[:-1], k.known_shape()[2])
    return padded


def _build_query_positions(op: Builder, q: Value, past: Value | None, lengths: Value | None) -> Value:
    """The position of each query in the key sequence."""
    query_count = build_token_count(op, q)
    positions = op.Unsqueeze(op.Range(0, query_count, 1), [0, 1, 3])
    if past:
        return op.Add(positions, build_token_count(op, past))
    return op.Add(positions, op.Sub(lengths, query_count)) if lengths else positions


@rule(lambda op: op.Attention(...))
def _attention(op: Builder, node: Node) -> list[Value]:
    attrs, (mask, past_keys, past_values, lengths) = node.attrs, map(node.optional, range(3, 7))
    require(node.input(0).dtype == "float32", f"the element type is {node.input(0).dtype}; expected float32")
    precision = attrs.get("softmax_precision", FLOAT)
    require(precision in (FLOAT, DOUBLE), f"softmax_precision must be 1 (float) or 11 (double); got {precision}")
    require(bool(past_keys) == bool(past_values), "expected both past_key and past_value, or neither; got one")
    q = _split_heads(op, node.input(0), attrs.get("q_num_heads"))
    k, v = (_split_heads(op, node.input(index), attrs.get("kv_num_heads")) for index in (1, 2))
    parts = [past_keys, k] if past_keys else [k]
    if past_keys:
        k, v = op.Concat(past_keys, k, axis=2), op.Concat(past_values, v, axis=2)
    head_size, scale = q.known_shape()[3], attrs.get("scale")
    if scale is None and not (isinstance(head_size, int) and head_size > 0):
        q, scale = op.Div(q, op.Sqrt(op.Cast(op.Shape(q, start=3), to=FLOAT))), 1.0

    lengths = lengths and op.Unsqueeze(lengths, [1, 2, 3])
    positions = _build_query_positions(op, q, past_keys, lengths)
    left, right = attrs.get("left_window_size", -1), 0 if attrs["is_causal"] else attrs.get("right_window_size", -1)
    limit = None if right < 0 else op.Add(positions, right) if right else positions
    if lengths:
        limit = op.Min(limit, op.Sub(lengths, 1)) if limit else op.Sub(lengths, 1)
    start = None if left < 0 else op.Sub(positions, left)
    operands = Inputs(q, k, v, mask and _to_additive_mask(op, mask, k, parts), limit, start=start)
    attributes = {
        "scale": head_size**-0.5 if scale is None and isinstance(head_size, int) else scale,
        "zero_rows": int(ZeroRows.NO_KEY),
    }
    attributes |= {"softcap": attrs["softcap"]} if attrs["softcap"] else {}
    attributes |= {"fill": -math.inf} if limit or start else {}
    if node.is_output_used(3):
        mode = attrs["qk_matmul_output_mode"]
        require(mode in range(4), f"qk_matmul_output_mode must be 0, 1, 2 or 3; got {mode}")
        intermediates = decompose_attention(op, operands, attributes)
        result, scores = intermediates.result, [intermediates[mode]]
    else:
        result, scores = op.FusedAttention(*operands, **attributes), []
    if node.input(0).rank == 3:
        width = dims.multiply_dims(result.known_shape()[1::2])
        result = op.Reshape(op.Transpose(result, perm=[0, 2, 1, 3]), [0, 0, width if isinstance(width, int) else -1])
    return [result, k, v, *scores]


RULES = [_attention]
