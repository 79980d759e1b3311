"""MatMulNBits(x, ...);  x @ DequantizeLinear(...)                ->  FC(x, BlockWeights(...))
GatherBlockQuantized(...);  Gather(DequantizeLinear(...), ids)  ->  BlockGather(ids, ...)

Other plugins dequantize a declined node's weights at load, and report a malformed node.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx

from opweld import Array, Builder, Context, Decline, Node, Value, require, rule
from opweld_native.block_quant import require_format

# By DequantizeLinear's element type: its bit width, and the offset that makes it unsigned.
INTEGER_FORMATS = {"int2": (2, 2), "uint2": (2, 0), "int4": (4, 8), "uint4": (4, 0), "int8": (8, 128), "uint8": (8, 0)}
INT8_ACCURACY = 4  # the accuracy_level that lets activations be rounded to int8
FLOAT_TYPES = ("float32", "float16", "bfloat16")
INDEX_TYPES = ("int64", "int32")
TABLE_TYPES = ("uint8", "int4", "uint4")


class PackedWeights(NamedTuple):
    """The inputs and attributes of either operator."""

    inputs: list[Value | None]
    attrs: dict[str, Any]


def _create_packed_weights(
    quantized: Array, scales: Array, zeros: Array | None, *, k: int, bits: int, block_size: int
) -> PackedWeights:
    require(min(k, quantized.size) > 0, f"K is {k} and the weights have {quantized.size} bytes; expected at least 1")
    n, block_count = len(quantized), -(-k // block_size)
    require(quantized.dtype == np.uint8, f"the weights are {quantized.dtype}; expected uint8")
    require(
        quantized.size * 8 == n * block_count * block_size * bits and scales.size == n * block_count,
        f"got {quantized.size} weight bytes and {scales.size} scales; "
        f"expected {n * block_count} blocks of {block_size * bits // 8} bytes",
    )
    require(scales.dtype.name in FLOAT_TYPES, f"the scales are {scales.dtype}; expected one of {FLOAT_TYPES}")
    if zeros is not None:
        require(zeros.size == scales.size, f"got {zeros.size} zero points; expected {scales.size}, one per scale")
    zeros = None if zeros is None or (zeros == 1 << bits - 1).all() else zeros
    inputs = [None if x is None else Value.of(x.reshape(n, -1)) for x in (quantized, scales, zeros)]
    return PackedWeights(inputs, {"depth": k, "bits": bits, "block_size": block_size})


def _read_packed_bytes(
    quantized: Value, scales: Value, zeros: Value | None, *, n: int, k: int, bits: int, block_size: int
) -> PackedWeights:
    """Reads ONNX Runtime's layout, in which integer zero points are packed like the weights."""
    require_format(bits, block_size)
    data, scale_data = (x.known_constant("a tensor of weights or scales") for x in (quantized, scales))
    zero_points = zeros.known_constant("the tensor of zero points") if zeros else None
    sizes = [x.size for x in (data, scale_data, zero_points) if x is not None]
    require(
        n > 0 and all(size % n == 0 for size in sizes), f"N is {n}; expected a divisor of the element counts {sizes}"
    )
    if zero_points is not None and zero_points.dtype == np.uint8 and bits < 8:
        block_count = scale_data.size // n
        byte_count = n * -(-block_count * bits // 8)
        require(zero_points.size == byte_count, f"the zero points have {zero_points.size} bytes; expected {byte_count}")
        zero_points = np.stack([zero_points >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1)
        zero_points = zero_points.reshape(n, -1)[:, :block_count]
    return _create_packed_weights(data.reshape(n, -1), scale_data, zero_points, k=k, bits=bits, block_size=block_size)


def _pack_integers(
    quantized: Value, scales: Value, zeros: Value | None, *, axis: int, block_size: int
) -> PackedWeights:
    """Reads DequantizeLinear's layout: one integer per element, with blocks along `axis`."""

    def get_k_minor_array(x: Value) -> Array:
        require(x.rank == 2, f"{x.name!r} has rank {x.rank}; expected 2")
        return x.known_constant("a tensor of weights, scales or zero points").swapaxes(axis, 1)

    def to_unsigned(x: Value) -> Array:
        return np.ascontiguousarray(get_k_minor_array(x).astype(np.int8).view(np.uint8) + np.uint8(offset))

    require(
        str(quantized.dtype) in INTEGER_FORMATS,
        f"the weights are {quantized.dtype}; expected one of {list(INTEGER_FORMATS)}",
    )
    bits, offset = INTEGER_FORMATS[str(quantized.dtype)]
    data, scale_data = get_k_minor_array(quantized), np.ascontiguousarray(get_k_minor_array(scales))
    k = data.shape[1]
    limit = 2 * max(k, 256)
    require(0 < block_size < limit, f"block_size is {block_size}; expected 1 to {limit - 1} for K = {k}")
    require(len(scale_data) == len(data), f"the scales cover {len(scale_data)} columns; expected {len(data)}")
    require_format(bits, block_size)
    data = np.pad(to_unsigned(quantized), [(0, 0), (0, -k % block_size)])
    data = functools.reduce(np.bitwise_or, (data[:, index :: 8 // bits] << index * bits for index in range(8 // bits)))
    zero_points = to_unsigned(zeros) if zeros else np.full(scale_data.shape, offset, np.uint8)
    return _create_packed_weights(data, scale_data, zero_points, k=k, bits=bits, block_size=block_size)


def _cast_to(op: Builder, x: Value, dtype: Any) -> Value:
    require(dtype is not None, f"cannot cast {x.name!r}: the target element type is unknown")
    return x if x.dtype == dtype else op.Cast(x, to=onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class _Importer:
    """Caches its conversions, so that tied embedding and LM head weights remain one constant."""

    def __init__(self, context: Context) -> None:
        self._context, self._op = context, context.op
        self._read_packed_bytes = functools.cache(_read_packed_bytes)
        self._pack_integers = functools.cache(_pack_integers)
        self.handlers: dict[str, Callable[[Node], Value | None]] = {
            "com.microsoft.MatMulNBits": self._import_matmul_n_bits,
            "com.microsoft.GatherBlockQuantized": self._import_gather_block_quantized,
            "MatMul": self._import_matmul,
            "Gemm": self._import_matmul,
            "Gather": self._import_gather,
        }

    def _build_fc(self, node: Node, packed: PackedWeights, bias: Value | None, int8_rows: bool = False) -> Value:
        op, x = self._op, node.input(0)
        require(x.known_shape(), f"{x.name!r} has rank 0; expected at least 1")
        weights = op.BlockWeights(*packed.inputs, **packed.attrs, int8_rows=int(int8_rows) or None)
        if bias:
            bias_shape = weights.known_shape()[1:]
            require(bias.shape == bias_shape, f"the bias has shape {bias.shape}; expected {bias_shape}")
            bias = Value.of(bias.known_constant("the bias").astype(np.float32, copy=False))
        if "FC" not in op.operators:  # as in the pass set `none`
            matmul = op.node("MatMul", [_cast_to(op, x, "float32"), weights])
            self._context.require_ours(matmul)
            return _cast_to(op, op.Add(matmul.output, bias) if bias else matmul.output, x.dtype)
        attrs = {"in_num_col_dims": len(x.known_shape()) - 1, "post_ops": ()}
        fc = op.node("FC", [_cast_to(op, x, "float32"), weights, bias], attrs)
        self._context.require_ours(fc)  # any other kernel would have the weights dequantized in each request
        return _cast_to(op, fc.output, x.dtype)

    def _build_gather(self, node: Node, packed: PackedWeights) -> Value:
        return _cast_to(
            self._op, self._op.BlockGather(node.input(1), *packed.inputs, **packed.attrs), node.output.dtype
        )

    def _build_gather_or_zero(self, node: Node, packed: PackedWeights) -> Value:
        """Unlike in Gather, an index that is out of range selects zeros."""
        op, ids, row_count = self._op, node.input(1), node.input(0).known_shape()[0]
        if not isinstance(row_count, int):
            raise Decline(f"the table has {row_count} rows; expected a static count")
        clamped = op.Clip(ids, np.array(-row_count, ids.dtype), np.array(row_count - 1, ids.dtype))
        rows = op.BlockGather(clamped, *packed.inputs, **packed.attrs)
        return _cast_to(op, op.Where(op.Unsqueeze(op.Equal(clamped, ids), [-1]), rows, 0.0), node.output.dtype)

    def _import_matmul_n_bits(self, node: Node) -> Value:
        input_types = [FLOAT_TYPES, ["uint8"], FLOAT_TYPES, ["uint8", *FLOAT_TYPES], INDEX_TYPES, FLOAT_TYPES]
        return self._op.import_node(node, self._convert_matmul_n_bits, input_types)[0]

    def _import_gather_block_quantized(self, node: Node) -> Value:
        input_types = [TABLE_TYPES, INDEX_TYPES, FLOAT_TYPES, [str(node.input(0).dtype)]]
        return self._op.import_node(node, self._convert_gather_block_quantized, input_types)[0]

    def _convert_matmul_n_bits(self, node: Node) -> Value:
        attrs = node.attrs
        layout, missing = attrs.get("weight_prepacked", 0), sorted({"K", "N", "block_size"} - attrs.keys())
        require(not layout, f"weight_prepacked is {layout}, the layout of another device; expected 0")
        require(not node.optional(4), "the input g_idx is present; expected contiguous blocks")
        require(not missing, f"the required attributes {missing} are missing")
        sizes = {"n": attrs["N"], "k": attrs["K"], "bits": attrs.get("bits", 4), "block_size": attrs["block_size"]}
        packed = self._read_packed_bytes(node.input(1), node.input(2), node.optional(3), **sizes)
        return self._build_fc(node, packed, node.optional(5), attrs.get("accuracy_level") == INT8_ACCURACY)

    def _convert_gather_block_quantized(self, node: Node) -> Value:
        table, attrs = node.input(0), node.attrs
        block_size, bits = attrs.get("block_size", 128), attrs.get("bits", 4)
        axes = attrs.get("gather_axis", 0), attrs.get("quantize_axis", 1)
        require(table.rank == 2, f"the table has rank {table.rank}; expected 2")
        require(axes[0] in (0, -2) and axes[1] in (1, -1), f"gather_axis and quantize_axis are {axes}; expected (0, 1)")
        if table.dtype != np.uint8:
            return self._build_gather_or_zero(
                node, self._pack_integers(table, node.input(2), node.optional(3), axis=1, block_size=block_size)
            )
        require_format(bits, block_size)
        sizes = {
            "n": table.known_shape()[0],
            "k": table.known_shape()[1] * (8 // bits),
            "bits": bits,
            "block_size": block_size,
        }
        source = reshape.input(0) if (reshape := table.made_by("Reshape")) else table
        return self._build_gather_or_zero(
            node, self._read_packed_bytes(source, node.input(2), node.optional(3), **sizes)
        )

    def _match_dequantize(self, matrix: Value, axis: int) -> PackedWeights | None:
        """None unless a blocked DequantizeLinear produces `matrix`. Declines if its block axis is not `axis`."""
        if (transpose := matrix.made_by("Transpose")) and list(transpose.attrs.get("perm", [1, 0])) == [1, 0]:
            matrix, axis = transpose.input(0), 1 - axis
        source = matrix.made_by("DequantizeLinear")
        if source is None or not source.attrs["block_size"] or source.input(0).constant is None:
            return None
        block_axis = source.attrs["axis"]
        require(block_axis in (axis, axis - 2), f"the block axis is {block_axis}; expected {axis}, the K axis")
        parameters = source.input(0), source.input(1), source.optional(2)
        return self._pack_integers(*parameters, axis=axis, block_size=source.attrs["block_size"])

    def _import_matmul(self, node: Node) -> Value | None:
        attrs, packed = node.attrs, self._match_dequantize(node.input(1), int(bool(node.attrs.get("transB"))))
        if packed is None:
            return None
        gemm_attrs = attrs.get("transA", 0), attrs.get("alpha", 1), attrs.get("beta", 1)
        require(gemm_attrs == (0, 1, 1), f"transA, alpha and beta are {gemm_attrs}; expected (0, 1, 1)")
        return self._build_fc(node, packed, node.optional(2))

    def _import_gather(self, node: Node) -> Value | None:
        packed = self._match_dequantize(node.input(0), 1) if node.attrs["axis"] == 0 else None
        return packed and self._build_gather(node, packed)


def import_packed_weights(context: Context) -> None:
    importer = _Importer(context)
    for node in context.graph.nodes():
        try:
            if node.op in importer.handlers and (result := importer.handlers[node.op](node)):
                context.replace(node, result, node.op.rpartition(".")[2])
        except Decline as decline:
            context.decline(node, str(decline))


# The import emits MatMul where FC is undefined. A pattern of FC alone would report that for every model.
@rule(lambda op, x, bias: op(["FC", "MatMul"], x, op.BlockWeights(...).shared()).named("layer") + bias)
def _bias(op: Builder, layer: Value, bias: Value) -> Value | None:
    """As a post-op, the bias would prevent fusion into JoinedFC or GatedFC."""
    fc = layer.made_by("FC")
    is_bias = bias.constant is not None and bias.shape == layer.known_shape()[-1:]
    return op.like(fc, bias=bias).output if is_bias and fc and not fc.attrs.get("post_ops") else None


BIAS_RULES = [_bias]
