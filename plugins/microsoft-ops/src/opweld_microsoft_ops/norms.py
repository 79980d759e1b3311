"""Normalizations with a fused residual addition or embedding lookup."""

import numpy as np
from onnx import TensorProto

from opweld import Builder, Node, Value, require
from opweld_microsoft_ops.mapping import add_optional, cast_like, declare_operator

EPSILON = 1e-12  # the default of the com.microsoft norms


def _import_skip_norm(op: Builder, node: Node) -> list[Value]:
    """The outputs are the result, the mean, the inverse standard deviation, and the sum."""
    subtracts_mean, epsilon = "Simplified" not in node.op, node.attrs.get("epsilon", EPSILON)
    # The bias is added first, so that it can be fused into the preceding matmul.
    total = op.Add(add_optional(op, node.input(0), node.optional(3 + subtracts_mean)), node.input(1))
    if subtracts_mean:
        result = op.LayerNormalization(total, node.input(2), node.optional(3), epsilon=epsilon)
    else:
        result = op.RMSNormalization(total, node.input(2), epsilon=epsilon)
    if len(node.outputs) == 1:
        return [result]
    total_f32 = op.Cast(total, to=TensorProto.FLOAT)
    mean = op.ReduceMean(total_f32, [-1])
    statistics = [
        mean if subtracts_mean else op.Mul(mean, 0.0),
        _compute_inverse_rms(op, op.Sub(total_f32, mean) if subtracts_mean else total_f32, [-1], epsilon),
    ]
    return [result, *statistics, total][: len(node.outputs)]


def _compute_inverse_rms(op: Builder, x: Value, axes: list[int], epsilon: float) -> Value:
    return op.Reciprocal(op.Sqrt(op.Add(op.ReduceMean(op.Mul(x, x), axes), epsilon)))


def _import_rms_norm(op: Builder, node: Node) -> list[Value]:
    x, scale, axis = node.input(0), node.input(1), node.attrs.get("axis", -1)
    epsilon = node.attrs.get("epsilon", 1e-5)
    result = op.RMSNormalization(cast_like(op, x, scale), scale, axis=axis, epsilon=epsilon)
    if len(node.outputs) == 1:
        return [result]
    axes = list(range(len(x.known_shape())))[axis:]
    return [result, _compute_inverse_rms(op, op.Cast(x, to=TensorProto.FLOAT), axes, epsilon)]


def _embed_and_normalize(
    op: Builder, node: Node, parameters: list[Value | None], positions: Value | None
) -> list[Value]:
    """The outputs are the result, the number of unmasked tokens in each sequence, and the sum."""
    ids, segment_ids, mask = node.input(0), node.optional(1), node.optional(7)
    word_table, position_table, segment_table, scale, bias = parameters
    require(
        word_table and position_table and scale,
        "word_embedding, position_embedding or gamma is missing; all are required",
    )
    positions = positions or op.Range(0, op.Gather(op.Shape(ids), 1), 1)
    total = op.Add(op.Gather(word_table, ids), op.Gather(position_table, positions))
    total = add_optional(op, total, segment_table and segment_ids and op.Gather(segment_table, segment_ids))
    result = op.LayerNormalization(total, scale, bias, epsilon=node.attrs.get("epsilon", EPSILON))
    if mask is None:
        lengths = op.ConstantOfShape(op.Shape(ids, end=1), value=np.zeros(1, np.int32))
    else:
        lengths = op.ReduceSum(op.Cast(op.Equal(mask, np.int32(1)), to=TensorProto.INT32), [1], keepdims=0)
    return [result, lengths, total][: len(node.outputs)]


def _import_embed_norm(op: Builder, node: Node) -> list[Value]:
    return _embed_and_normalize(op, node, [node.optional(index) for index in range(2, 7)], node.optional(8))


def _import_quantized_embed_norm(op: Builder, node: Node) -> list[Value]:
    def dequantize_input(index: int) -> Value | None:
        quantized = node.optional(index)
        return quantized and op.DequantizeLinear(quantized, node.input(index + 6), node.optional(index + 11))

    return _embed_and_normalize(op, node, [dequantize_input(index) for index in range(2, 7)], None)[:2]


OPERATORS = [
    declare_operator("SkipLayerNormalization", _import_skip_norm),
    declare_operator("SkipSimplifiedLayerNormalization", _import_skip_norm),
    declare_operator(
        "SimplifiedLayerNormalization", _import_rms_norm, domain=""
    ),  # ONNX Runtime puts it among ONNX's own
    declare_operator("EmbedLayerNormalization", _import_embed_norm),
    declare_operator("QEmbedLayerNormalization", _import_quantized_embed_norm),
]
