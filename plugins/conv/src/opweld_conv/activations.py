"""activation(Conv(x)),  Conv(x) + residual,  Conv(x) * gate,  and sequences of those  ->  FusedConv with post-ops
activation(Concat(Conv(a), Conv(b), ...))  ->  Concat(FusedConv(a), FusedConv(b), ...)
"""

from opweld import Builder, Context, Node, Value, post_ops, require, rule
from opweld_conv.operator import CONVOLUTIONS, has_single_consumer

_PRODUCERS = (*CONVOLUTIONS, "ConvTranspose")


def _require_float32(conv: Node) -> None:
    require(conv.input(0).dtype == "float32", f"expected element type float32; got {conv.input(0).dtype}")


@rule(lambda op: op(post_ops.OPERATORS, op.ConvTranspose(...).named("y"), ...))
def _transposed(op: Builder, node: Node, y: Value, context: Context) -> Value | None:
    """Converts the ConvTranspose to a FusedConv, to which the `absorb` rule then appends post-ops."""
    conv = y.producer
    if conv is None or post_ops.recognize(node, y, context) is None:
        return None
    _require_float32(conv)
    fused = op.node("FusedConv", conv.inputs, conv.attrs | {"transposed": 1}, name=conv.name).output
    return op.like(node, [fused if value is y else value for value in node.inputs]).output


@rule(lambda op: op(post_ops.OPERATORS, op.Concat(...).named("concatenated"), ...))
def _after_concat(op: Builder, node: Node, concatenated: Value, context: Context) -> Value | None:
    concat, match = concatenated.producer, post_ops.recognize(node, concatenated, context)
    if concat is None or match is None or match[1] is not None:
        return None
    if not any(source.made_by(*_PRODUCERS) for source in concat.operands):
        return None
    _require_float32(concat)
    for index, source in enumerate(concat.operands):
        require(source.made_by(*_PRODUCERS), f"Concat input {index} is not produced by a convolution")
        require(has_single_consumer(source), f"Concat input {index} has another consumer")
    activated_inputs = {
        source: op.like(node, [source if value is concatenated else value for value in node.inputs]).output
        for source in concat.operands
    }
    return op.like(concat, [activated_inputs[source] for source in concat.operands]).output


RULES = [post_ops.absorb(CONVOLUTIONS, check=_require_float32, fused_op="FusedConv"), _transposed, _after_concat]
