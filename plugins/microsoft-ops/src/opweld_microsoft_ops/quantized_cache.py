"""GroupQueryAttention's quantized KV cache: clip(round(x / scale)), as int8, or as two int4 + 8 in each uint8."""

from typing import Any

import numpy as np
from onnx import TensorProto

from opweld import Builder, Decline, Node, Value, require
from opweld_microsoft_ops.mapping import cast_to_float32

INT4_OFFSET = 8.0
_DTYPES: dict[int, np.dtype[Any]] = {8: np.dtype(np.int8), 4: np.dtype(np.uint8)}


def get_cache_dtype(node: Node) -> np.dtype[Any] | None:
    return _DTYPES.get(node.attrs.get("kv_cache_bit_width", 0), node.input(0).dtype)


def get_cache_scales(op: Builder, node: Node, prefix: str, scale: Value | None, head_size: int) -> Value | None:
    """Float32 scales that broadcast against the cache, or None if it is not quantized. `prefix` is "k" or "v"."""
    granularity, bits = node.attrs.get(f"{prefix}_quant_type", "NONE").upper(), node.attrs.get("kv_cache_bit_width", 0)
    require(
        granularity in ("NONE", "PER_TENSOR", "PER_CHANNEL"),
        f"{prefix}_quant_type is {granularity!r}; expected 'NONE', 'PER_TENSOR' or 'PER_CHANNEL'",
    )
    expected_bits = [0] if granularity == "NONE" else list(_DTYPES)
    require(
        bits in expected_bits,
        f"kv_cache_bit_width is {bits}; expected one of {expected_bits} with {prefix}_quant_type {granularity!r}",
    )
    past, dtype = node.optional(3 if prefix == "k" else 4), get_cache_dtype(node)
    if past and past.dtype is not None and past.dtype != dtype:
        raise Decline(
            f"{past.name!r} has the element type {past.dtype}; expected {dtype} with kv_cache_bit_width {bits}"
        )
    if granularity == "NONE":
        return None
    if scale is None:
        raise Decline(f"{prefix}_quant_type is {granularity!r}, but {prefix}_scale is missing")
    require(head_size * bits % 8 == 0, f"the head size is {head_size}; an int4 cache requires an even size")
    shape = [1] if granularity == "PER_TENSOR" else [node.attrs["kv_num_heads"], 1, head_size]
    return op.Reshape(cast_to_float32(op, scale), shape)


def quantize_cache(op: Builder, x: Value, scales: Value | None, bits: int, head_size: int) -> Value:
    if scales is None:
        return x
    # ONNX Runtime multiplies by the reciprocal, which decides ties, and quantizes with 1 where a scale is 0.
    reciprocals = op.Div(1.0, op.Where(op.Equal(scales, 0.0), 1.0, scales))
    limit = 2.0 ** (bits - 1)
    integers = op.Clip(op.Round(op.Mul(cast_to_float32(op, x), reciprocals)), -limit, limit - 1)
    return op.Cast(integers, to=TensorProto.INT8) if bits == 8 else _pack_int4(op, integers, head_size)


def dequantize_cache(op: Builder, cache: Value, scales: Value | None, head_size: int) -> Value:
    if scales is None:
        return cache
    integers = cast_to_float32(op, cache)
    return op.Mul(_unpack_int4(op, integers, head_size) if cache.dtype == "uint8" else integers, scales)


def _pack_int4(op: Builder, integers: Value, head_size: int) -> Value:
    low, high = (op.Slice(op.Add(integers, INT4_OFFSET), [start], [head_size], [3], [2]) for start in (0, 1))
    return op.Cast(op.Add(low, op.Mul(high, 16.0)), to=TensorProto.UINT8)


def _unpack_int4(op: Builder, packed: Value, head_size: int) -> Value:
    high = op.Floor(op.Mul(packed, 1 / 16))
    pairs = op.Concat(*(op.Unsqueeze(x, [4]) for x in (op.Sub(packed, op.Mul(high, 16.0)), high)), axis=4)
    return op.Sub(op.Reshape(pairs, [0, 0, 0, head_size]), INT4_OFFSET)
