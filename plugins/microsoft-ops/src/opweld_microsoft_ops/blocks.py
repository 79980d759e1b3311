"""Block-quantized weights  ->  a float MatMul, or a Gather that dequantizes the selected rows"""

import math

import numpy as np
from onnx import TensorProto

from opweld import Array, Builder, Node, Value, dims, require
from opweld_microsoft_ops.mapping import add_optional, cast_like, cast_to_float32, declare_operator

# The codebooks of bitsandbytes, by quant_type: FP4, and quantiles of the normal distribution.
_FP4 = np.array([0, 0.0625, 8, 12, 4, 6, 2, 3], np.float32) / 12
_NF4 = """-1 -0.6961928 -0.52507305 -0.39491749 -0.28444138 -0.18477343 -0.091050036 0
    0.0795803 0.1609302 0.2461123 0.33791524 0.44070983 0.562617 0.72295684 1"""
CODEBOOKS = {0: np.concatenate([_FP4, -_FP4]), 1: np.array(_NF4.split(), np.float32)}


def unpack_bits(packed: Array, bits: int) -> Array:
    """[rows, bytes] -> [rows, elements]. The first element is in a byte's lowest bits."""
    parts = [packed >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return np.stack(parts, -1).reshape(len(packed), -1)


def _create_byte_table(bits: int) -> Array:
    """[256, 8 // bits]: the integers that each byte holds."""
    return unpack_bits(np.arange(256, dtype=np.uint8)[:, None], bits)


def _decode_bytes(op: Builder, packed: Value, table: Array) -> Value:
    return op.Gather(table, op.Cast(packed, to=TensorProto.INT32))


def _check_size(x: Value, name: str, element_count: int) -> None:
    """If the shape is not static, a Reshape checks it in each request."""
    if x.shape is not None and (shape := dims.static(x.shape)) is not None:
        count = math.prod(shape)
        require(count == element_count, f"{name} has {count} elements; K, N and block_size require {element_count}")


def _get_matmul_sizes(node: Node) -> list[int]:
    sizes = [node.attrs.get(name, 0) for name in ("K", "N", "block_size")]
    require(min(sizes) > 0, f"K, N or block_size is missing or not positive; got {sizes}")
    return sizes


def _import_matmul_n_bits(op: Builder, node: Node) -> Value:
    (k, n, block_size), bits = _get_matmul_sizes(node), node.attrs.get("bits", 4)
    require(bits in (2, 4, 8), f"bits is {bits}; expected 2, 4 or 8")
    layout = node.attrs.get("weight_prepacked", 0)
    require(not layout, f"weight_prepacked is {layout}, the layout of another device; expected 0")
    packed, scales, zeros, block_count = node.input(1), node.input(2), node.optional(3), -(-k // block_size)
    require(
        block_count * block_size * bits % 8 == 0,
        f"block_size is {block_size}; expected whole bytes in each column of B",
    )
    _check_size(packed, "B", n * block_count * block_size * bits // 8)
    _check_size(scales, "scales", n * block_count)
    if zeros:
        _check_size(zeros, "zero_points", n * (-(-block_count * bits // 8) if zeros.dtype == np.uint8 else block_count))
    is_constant = all(x is None or x.constant is not None for x in node.inputs[1:5])
    dequantize = _dequantize_at_load if is_constant else _dequantize_in_graph
    return add_optional(op, op.MatMul(node.input(0), dequantize(op, node, bits)), node.optional(5))


def _dequantize_in_graph(op: Builder, node: Node, bits: int) -> Value:
    """The [K, N] weights of a MatMulNBits, computed in each request."""
    (k, n, block_size), table = _get_matmul_sizes(node), _create_byte_table(bits).astype(np.float32)
    block_count, group_indices = -(-k // block_size), node.optional(4)
    groups = op.Slice(group_indices, [0], [k]) if group_indices else np.arange(k) // block_size

    def unpack_rows(packed: Value, column_count: int, padded_count: int) -> Value:
        return op.Slice(op.Reshape(_decode_bytes(op, packed, table), [n, padded_count]), [0], [column_count], [1])

    def repeat_per_weight(per_block: Value) -> Value:
        return op.Gather(op.Reshape(cast_to_float32(op, per_block), [n, block_count]), groups, axis=1)

    zeros = node.optional(3)
    if zeros and zeros.dtype == np.uint8:
        zeros = unpack_rows(zeros, block_count, block_count + -block_count % (8 // bits))
    quantized = unpack_rows(node.input(1), k, block_count * block_size)
    centered = op.Sub(quantized, repeat_per_weight(zeros) if zeros else float(1 << bits - 1))
    weights = cast_like(op, op.Mul(centered, repeat_per_weight(node.input(2))), node.input(2))
    return op.Transpose(weights, perm=[1, 0])


def _dequantize_at_load(_op: Builder, node: Node, bits: int) -> Value:
    """The [K, N] weights of a MatMulNBits, as a constant."""
    k, n, block_size = _get_matmul_sizes(node)
    packed, scales = (node.input(index).known_constant() for index in (1, 2))
    block_count = -(-k // block_size)
    zeros = np.full((n, block_count), 1 << bits - 1, np.float32)
    if zero_points := node.optional(3):
        zeros = zero_points.known_constant().reshape(n, -1)
        zeros = unpack_bits(zeros, bits) if zeros.dtype == np.uint8 else zeros
    groups = node.input(4).known_constant("g_idx")[:k] if node.optional(4) else np.arange(k) // block_size
    require(groups.shape == (k,), f"g_idx has shape {groups.shape}; expected K = {k} indices")
    low, high = groups.min(), groups.max()
    require(0 <= low <= high < block_count, f"g_idx ranges from {low} to {high}; expected 0 to {block_count - 1}")
    weights = unpack_bits(packed.reshape(n, -1), bits)[:, :k].astype(np.float32)
    weights -= zeros.take(groups, 1)
    weights *= scales.reshape(n, block_count).take(groups, 1)
    return Value.of(weights.astype(scales.dtype, copy=False).T)


def _infer_block_matmul(node: Node) -> None:
    """The definition would unpack the weights."""
    x = node.input(0)
    node.output.dtype, node.output.shape = x.dtype, x.shape and (*x.shape[:-1], node.attrs.get("N", 0))


def _import_matmul_bnb4(op: Builder, node: Node) -> Value:
    """The weights are [N, K] flattened into blocks, with the first element in a byte's highest bits."""
    (k, n, block_size), quant_type = _get_matmul_sizes(node), node.attrs.get("quant_type", -1)
    require(quant_type in CODEBOOKS, f"quant_type is {quant_type}; expected 0 (FP4) or 1 (NF4)")
    packed, scales, count = node.input(1), node.input(2), k * n
    _check_size(packed, "B", -(-count // 2))
    _check_size(scales, "absmax", -(-count // block_size))
    require(node.attrs.get("transB", 1), "transB is 0; expected 1")
    table = CODEBOOKS[quant_type][_create_byte_table(4)[:, ::-1]]
    if packed.constant is not None and scales.constant is not None:
        array = table[packed.constant].ravel()[:count] * scales.constant.ravel().repeat(min(block_size, count))[:count]
        array = array.astype(scales.dtype, copy=False).reshape(n, k)
        return op.MatMul(node.input(0), array.T)
    codes = op.Slice(op.Reshape(_decode_bytes(op, packed, table), [count + count % 2]), [0], [count])
    element_scales = op.Gather(op.Reshape(scales, [-(-count // block_size)]), op.Div(op.Range(0, count, 1), block_size))
    weights = op.Reshape(cast_like(op, op.Mul(codes, cast_to_float32(op, element_scales)), scales), [n, k])
    return op.MatMul(node.input(0), op.Transpose(weights, perm=[1, 0]))


def _import_gather_block_quantized(op: Builder, node: Node) -> Value:
    data, indices, scales, zeros = node.input(0), node.input(1), node.input(2), node.optional(3)
    rank, block_size, bits = len(scales.known_shape()), node.attrs.get("block_size", 128), node.attrs.get("bits", 4)
    axes = [node.attrs.get(name, default) for name, default in (("gather_axis", 0), ("quantize_axis", 1))]
    require(all(-rank <= item < rank for item in axes), f"gather_axis and quantize_axis are {axes}; the rank is {rank}")
    axis, quantize_axis = (item % rank for item in axes)
    require(data.dtype is not None, f"the element type of {data.name!r} is unknown; expected a static type")
    is_packed, is_float = data.dtype == np.uint8, str(data.dtype).startswith("float")
    require(is_float or bits in (2, 4, 8), f"bits is {bits}; expected 2, 4 or 8")
    require(block_size > 0 or (is_float and block_size == 0), f"block_size is {block_size}; expected a positive size")
    require(not (is_float and zeros), f"a table of {data.dtype} cannot have zero points")
    require(
        not is_packed or (axis, quantize_axis) == (0, rank - 1),
        f"gather_axis and quantize_axis are {axes}; uint8 data requires [0, {rank - 1}]",
    )
    elements_per_byte = 8 // bits if is_packed else 1
    length = op.Mul(op.Gather(op.Shape(data), quantize_axis), elements_per_byte)

    def gather_unpacked(packed: Value, rows: Value) -> Value:
        """The gathered rows, unpacked to one value per element."""
        if not is_packed:
            return _gather_narrow_type(op, packed, rows, axis, scales)
        parts = _decode_bytes(op, op.Gather(packed, rows), _create_byte_table(bits).astype(scales.dtype))
        return op.Reshape(
            parts,
            op.Concat(op.Shape(parts, end=-2), op.Mul(op.Shape(parts, start=-2, end=-1), elements_per_byte), axis=0),
            allowzero=1,
        )

    indices, row_count = op.Cast(indices, to=TensorProto.INT64), op.Gather(op.Shape(data), axis)
    rows = op.Min(op.Max(indices, op.Neg(row_count)), op.Sub(row_count, 1))
    block_indices = op.Div(op.Range(0, length, 1), block_size or length)
    scale_rows = op.Gather(block_indices, rows) if axis == quantize_axis else rows
    if is_float and axis != quantize_axis:  # one row of scales may serve all rows of the table
        scale_rows = op.Where(op.Equal(op.Gather(op.Shape(scales), axis), 1), 0, rows)

    def broadcast_blocks(per_block: Value) -> Value:
        if axis == quantize_axis:
            return per_block
        return op.Gather(per_block, block_indices, axis=quantize_axis if quantize_axis < axis else quantize_axis - rank)

    zero_point = (
        broadcast_blocks(gather_unpacked(zeros, scale_rows)) if zeros else float(1 << bits - 1) if is_packed else 0.0
    )
    result = op.Mul(
        op.Sub(gather_unpacked(data, rows), zero_point), broadcast_blocks(op.Gather(scales, scale_rows, axis=axis))
    )
    # Unlike in Gather, an index that is out of range selects zeros.
    in_range, trailing_axes = op.Equal(rows, indices), list(range(axis + 1 - rank, 0))
    return op.Where(op.Unsqueeze(in_range, trailing_axes) if trailing_axes else in_range, result, 0.0)


def _gather_narrow_type(op: Builder, data: Value, rows: Value, axis: int, like: Value) -> Value:
    """Rows of int4, float8 or float4 data. Native kernels hold no such type, so a constant is gathered as bytes."""
    if data.constant is None:
        return op.Gather(cast_like(op, data, like), rows, axis=axis)
    with np.errstate(invalid="ignore"):  # some float8 codes are NaN
        table = np.arange(256, dtype=np.uint8).view(data.constant.dtype).astype(np.float32).astype(like.dtype)
    return _decode_bytes(op, op.Gather(data.constant.view(np.uint8), rows, axis=axis), table)


OPERATORS = [
    declare_operator("GatherBlockQuantized", _import_gather_block_quantized),
    declare_operator("MatMulBnb4", _import_matmul_bnb4, _infer_block_matmul),
    declare_operator("MatMulNBits", _import_matmul_n_bits, _infer_block_matmul),
]
