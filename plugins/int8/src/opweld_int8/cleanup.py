"""Removes redundant QuantizeLinear and DequantizeLinear nodes.

quantize(MaxPool(dequantize(x)))  ->  MaxPool(x), and likewise for all MOVEMENT_OPS, if scale and zero match
quantize(Relu(x))  ->  quantize(x), if the zero point is the type's minimum
int8 activations  ->  uint8, which the CPU's dot-product instructions require
"""

import numpy as np

from opweld import Builder, Context, Node, Value, rule
from opweld_int8.layers import LAYER_OPS
from opweld_int8.parameters import SIGN_SHIFT, Affine, is_per_tensor, match_affine

MOVEMENT_OPS = ("MaxPool", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Slice", "Gather", "Expand")
MAX_MOVEMENT_DEPTH = 16


def make_unsigned(context: Context) -> None:
    op = context.op
    for node in context.graph.nodes():
        quantization = match_affine(node) if node.op == "QuantizeLinear" else None
        if quantization and quantization.signed and node.attached:
            unsigned = Affine(quantization.scale, quantization.zero + SIGN_SHIFT, signed=False)
            replacements = _rewrite_consumers(op, node.output, op.QuantizeLinear(node.input(0), *unsigned.to_scalars()))
            if replacements:
                context.replace_values(replacements, node)


def _rewrite_consumers(op: Builder, signed: Value, unsigned: Value, depth: int = 0) -> dict[Value, Value] | None:
    """Replacement outputs for the consumers of `signed`, through MOVEMENT_OPS. None if one requires int8."""
    if signed.is_output or depth > MAX_MOVEMENT_DEPTH:
        return None
    replacements: dict[Value, Value] = {}
    for consumer in signed.users:
        if consumer.input(0) is not signed or len(consumer.outputs) > 1 or signed in consumer.inputs[1:]:
            return None
        zero = consumer.input(2).scalar if consumer.optional(2) else 0
        if consumer.op in MOVEMENT_OPS:
            downstream = _rewrite_consumers(
                op, consumer.output, op.like(consumer, [unsigned, *consumer.inputs[1:]]).output, depth + 1
            )
            if downstream is None:
                return None
            replacements |= downstream
        elif (
            consumer.op in ("DequantizeLinear", *LAYER_OPS) and zero is not None and is_per_tensor(consumer.optional(1))
        ):
            inputs = [unsigned, consumer.optional(1), np.uint8(zero + SIGN_SHIFT), *consumer.inputs[3:]]
            replacements[consumer.output] = op.like(consumer, inputs).output
        else:
            return None
    return replacements


@rule(lambda op, x: op.QuantizeLinear(op.DequantizeLinear(x, ...).named("real").shared(), ...))
def _round_trip(node: Node, x: Value, real: Value) -> Value | None:
    quantization = match_affine(node)
    return x if quantization and quantization == match_affine(real.producer) else None


@rule(
    lambda op, x: op.QuantizeLinear(
        op(MOVEMENT_OPS, op.DequantizeLinear(x, ...).named("real").shared(), ...).named("moved"), ...
    )
)
def _move_bytes(op: Builder, node: Node, x: Value, real: Value, moved: Value) -> Value | None:
    quantization, move = match_affine(node), moved.producer
    if quantization is None or quantization != match_affine(real.producer) or move is None or len(move.outputs) > 1:
        return None
    return op.like(move, [x, *move.inputs[1:]]).output


@rule(lambda op, x: op.QuantizeLinear(op.Relu(x), ...))
def _relu(op: Builder, node: Node, x: Value) -> Value | None:
    quantization = match_affine(node)
    clamps = quantization and quantization.zero == -SIGN_SHIFT * quantization.signed
    return op.like(node, [x, *node.inputs[1:]]).output if clamps else None


@rule(lambda op, w, scale, zero: op.Transpose(op.DequantizeLinear(w, scale, zero).named("real").shared()))
def _transposed_weights(
    op: Builder, node: Node, real: Value, w: Value, scale: Value, zero: Value | None
) -> Value | None:
    source, perm = real.producer, node.attrs.get("perm", [])
    if source is None or w.constant is None or source.attrs["block_size"] or node.output.shape is None:
        return None
    axis = 0 if is_per_tensor(scale) else perm.index(source.attrs["axis"] % len(perm))
    return op.like(source, [w.constant.transpose(perm), scale, zero], axis=axis).output


RULES = [_round_trip, _move_bytes, _relu, _transposed_weights]
