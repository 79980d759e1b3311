"""FusedConv(X, W, B, *operands) = post_ops(Conv(X, W, B)), or of ConvTranspose if `transposed`"""

from collections.abc import Sequence
from typing import Any

from opweld import Array, Builder, Node, Operator, PostOp, Value, post_ops, require
from opweld_native.windows import WINDOW_ATTRIBUTES

CONVOLUTIONS = ("Conv", "FusedConv")
INPUTS = ("X", "W", "B")  # as ONNX names them
ATTRIBUTES = (*WINDOW_ATTRIBUTES, "kernel_shape", "paired", "post_ops", "precision", "transposed")
CHAINABLE_PRECISIONS = ("f32", "int16")  # at the others, FC has faster kernels than a pointwise convolution
SLICE_END = 2**62  # Slice clamps it to the axis's size


def is_transposed(conv: Node) -> bool:
    return conv.op == "ConvTranspose" or bool(conv.attrs.get("transposed"))


def get_onnx_attributes(conv: Node) -> dict[str, Any]:
    """The attributes that ONNX's Conv or ConvTranspose also has."""
    return {
        name: attr for name, attr in conv.attrs.items() if name not in ("post_ops", "transposed", "paired", "precision")
    }


def is_pointwise(conv: Node) -> bool:
    """Whether `conv` is a 1x1 convolution without groups, strides or padding."""
    shape, attrs = conv.input(1).shape, conv.attrs
    return (
        shape is not None
        and set(shape[2:]) == {1}
        and not is_transposed(conv)
        and attrs.get("group", 1) == 1
        and set(attrs.get("strides", ())) <= {1}
        and not any(attrs.get("pads", ()))
    )


def get_bias(conv: Node, filter_count: int) -> Array | None:
    """Declines unless the bias is absent, or a constant with one element per filter."""
    if (bias := conv.optional(2)) is None:
        return None
    array = bias.known_constant("the bias")
    require(array.shape == (filter_count,), f"expected a bias of shape ({filter_count},); got {array.shape}")
    return array


def require_post_op_limit(ops: Sequence[PostOp]) -> None:
    require(len(ops) <= post_ops.MAX_POST_OPS, f"expected at most {post_ops.MAX_POST_OPS} post-ops; got {len(ops)}")


def has_single_consumer(value: Value) -> bool:
    return len(value.users) == 1 and not value.is_output


def _build_unfused_convolution(op: Builder, node: Node) -> Value:
    return op.node(
        "ConvTranspose" if is_transposed(node) else "Conv", [*map(node.optional, INPUTS)], get_onnx_attributes(node)
    ).output


FUSED_CONV = Operator(
    "FusedConv",
    lambda op, node: post_ops.spell_out(op, _build_unfused_convolution(op, node), node),
    inputs=["X", "W", "B?"],
    attributes=[f"{name}?" for name in ATTRIBUTES],
)
