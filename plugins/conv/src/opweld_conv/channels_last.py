"""Transpose(FC(activation(FC(t))) * scale) to NCHW  ->  Conv(activation(Conv(Transpose(t) to NCHW))) * scale

An FC on an NHWC image is a pointwise convolution, and on channels-last data the Transpose is a view. As convolutions,
the layers fold their scale, absorb the residual that follows the Transpose, and can be part of a chain.
"""

import numpy as np

from opweld import ELEMENTWISE, Builder, Context, Node, Priority, Value, rule
from opweld_conv.operator import CHAINABLE_PRECISIONS, has_single_consumer

TO_NCHW = [0, 3, 1, 2]


def _is_pointwise_layer(node: Node) -> bool:
    """Whether `node` is an FC over the last axis, with constant weights and bias and nothing fused."""
    if node.op != "FC" or node.attrs["in_num_col_dims"] != 3 or node.attrs.get("post_ops") or "reshape" in node.attrs:
        return False
    weights, bias = node.input("weights").constant, node.optional("bias")
    has_constant_bias = bias is None or (bias.constant is not None and bias.shape == node.output.known_shape()[3:])
    return weights is not None and weights.size > 0 and has_constant_bias


def _find_image_input(node: Node) -> Value | None:
    """The only variable input of an FC, or of an element-wise operator whose constants are per channel."""
    variables = [value for value in node.operands if value.constant is None]
    if len(variables) != 1 or variables[0].rank != 4 or variables[0].dtype != "float32":
        return None
    is_per_channel = node.op in ELEMENTWISE and all(
        value.rank in (0, 1) for value in node.operands if value not in variables
    )
    return variables[0] if is_per_channel or _is_pointwise_layer(node) else None


def _convert_to_nchw(op: Builder, node: Node, image: Value) -> Value:
    if node.op == "FC":
        filters = node.input("weights").known_constant().T[:, :, None, None]
        # SAME_UPPER adds no padding here. Unlike explicit pads, it accepts an empty image, as the FC does.
        return op.Conv(image, filters, node.optional("bias"), auto_pad="SAME_UPPER")

    def convert_input(value: Value | None) -> Value | None:
        if value is None or (value.constant is not None and value.constant.size == 1):
            return value
        return image if value.constant is None else Value.of(np.reshape(value.constant, (-1, 1, 1)))

    return op.like(node, [convert_input(value) for value in node.inputs]).output


@rule(lambda op, x: op.Transpose(x))
def _fc_to_conv(op: Builder, node: Node, x: Value, context: Context) -> Value | None:
    if list(node.attrs.get("perm") or ()) != TO_NCHW or context.options.precision not in CHAINABLE_PRECISIONS:
        return None
    nodes: list[Node] = []
    while has_single_consumer(x) and x.producer and (source := _find_image_input(x.producer)):
        nodes.append(x.producer)
        x = source
    while nodes and nodes[-1].op != "FC":
        x = nodes.pop().output
    if not nodes:
        return None
    for layer in nodes:
        if layer.op == "FC":
            context.require_ours(layer, up_to=Priority.PACKED_SPECIALIZED)
    image = op.Transpose(x, perm=TO_NCHW)
    for layer in reversed(nodes):
        image = _convert_to_nchw(op, layer, image)
    return image


RULES = [_fc_to_conv]
