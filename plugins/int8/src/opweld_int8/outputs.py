"""A quantized layer absorbs its consumers, in this order:

activations, scales and sums  ->  post-ops
quantize(layer)  ->  a layer with y_scale
quantize(dequantize(layer) + dequantize(other))  ->  a layer with a residual, which still rounds twice
"""

from opweld import Builder, Node, Value, dims, post_ops, require, rule
from opweld_int8.layers import LAYER_OPS, RESIDUAL, copy_layer
from opweld_int8.parameters import match_affine, require_affine


def _require_float_output(layer: Node) -> None:
    require(layer.output.dtype == "float32", f"the layer's output must be float32; got {layer.output.dtype}")


@rule(lambda op: op.QuantizeLinear(op(LAYER_OPS, ...).named("real"), ...))
def _quantize(op: Builder, node: Node, real: Value) -> Value:
    assert real.producer
    _require_float_output(real.producer)
    scale, zero, signed = require_affine(node)
    return copy_layer(op, real.producer, {}, y_scale=scale, y_zero=zero, y_signed=int(signed))


@rule(
    lambda op, residual: op.QuantizeLinear(
        op.DequantizeLinear(op(LAYER_OPS, ...).named("y"), ...).named("y_real")
        + op.DequantizeLinear(residual, ...).named("residual_real").shared(),
        ...,
    )
)
def _add(op: Builder, node: Node, y: Value, y_real: Value, residual: Value, residual_real: Value) -> Value | None:
    layer = y.producer
    if layer is None or "y_scale" not in layer.attrs or layer.optional(RESIDUAL) or residual is y:
        return None
    total, addend = require_affine(node), require_affine(residual_real.producer)
    expected = layer.attrs["y_scale"], layer.attrs["y_zero"], layer.attrs["y_signed"]
    actual = match_affine(y_real.producer)
    require(actual == expected, f"the layer's output must be dequantized with {expected}; got {actual}")
    require(
        not total.signed and not addend.signed,
        f"the sum and the residual must be uint8; got {node.output.dtype} and {residual.dtype}",
    )
    require(dims.fits(residual.shape, y.shape), f"the residual must broadcast to {y.shape}; got {residual.shape}")
    attrs = {"residual_scale": addend.scale, "residual_zero": addend.zero}
    return copy_layer(op, layer, {RESIDUAL: residual}, **attrs, sum_scale=total.scale, sum_zero=total.zero)


RULES = [post_ops.absorb(LAYER_OPS, check=_require_float_output), _quantize, _add]
