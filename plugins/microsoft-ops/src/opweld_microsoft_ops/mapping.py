"""Declares an imported operator, and builds the subgraphs that several definitions share."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx

from opweld import Builder, Decline, Node, Operator, UnsupportedError, Value, require, schema_of
from opweld_microsoft_ops import signatures

Definition = Callable[[Builder, Node], Value | Sequence[Value]]


def declare_operator(
    name: str, definition: Definition, infer: Callable[[Node], None] | None = None, domain: str = "com.microsoft."
) -> Operator:
    """These operators have no kernels, so a definition that declines makes the model unsupported."""

    def define(op: Builder, node: Node) -> Value | Sequence[Value]:
        try:
            _check_flags(node)
            input_types, ignored = signatures.get_input_types(name, node), signatures.get_ignored_attributes(name, node)
            return op.import_node(node, lambda tracked: definition(op, tracked), input_types, ignored)
        except Decline as decline:
            raise UnsupportedError(f"cannot run {node}: {decline}") from None

    return Operator(domain + name, define, infer)


def _check_flags(node: Node) -> None:
    for name in signatures.FLAGS & node.attrs.keys():
        require(node.attrs[name] in (0, 1), f"the attribute {name!r} is {node.attrs[name]!r}; expected 0 or 1")


def ignore_attributes(node: Node, *names: str) -> None:
    """Mark attributes as read, in a branch where they cannot change the result."""
    for name in names:
        node.attrs.get(name)


def get_standard_attributes(node: Node, standard_op: str) -> dict[str, Any]:
    """The attributes of `node` that ONNX's operator `standard_op` has too."""
    schema = schema_of(standard_op)
    return {name: node.attrs[name] for name in node.attrs if schema and name in schema.attributes}


def get_static_size(x: Value, axis: int) -> int:
    size = x.known_shape()[axis]
    if not isinstance(size, int):
        raise Decline(f"axis {axis} of {x.name!r} has size {size}; expected a static size")
    return size


def import_as_standard(op: Builder, node: Node) -> Value:
    """ONNX's operator of the same name."""
    name = node.op.rpartition(".")[2]
    return op.node(name, node.inputs, get_standard_attributes(node, name)).output


def cast_to_float32(op: Builder, x: Value) -> Value:
    return x if x.dtype == "float32" else op.Cast(x, to=onnx.TensorProto.FLOAT)


def add_optional(op: Builder, x: Value, addend: Value | None) -> Value:
    return x if addend is None else op.Add(x, addend)


def cast_like(op: Builder, x: Value, like: Value) -> Value:
    if like.dtype is None:
        raise Decline(f"the element type of {like.name!r} is unknown; expected a static type")
    return x if x.dtype == like.dtype else op.Cast(x, to=onnx.helper.np_dtype_to_tensor_dtype(like.dtype))


def dequantize_accumulators(op: Builder, sums: Value, a_scale: Value, b_scale: Value) -> Value:
    """float(sums) * (a_scale * b_scale), the subgraph that ONNX Runtime's quantizer emits."""
    sums, *scales = (cast_to_float32(op, x) for x in (sums, a_scale, b_scale))  # the sums overflow float16
    return cast_like(op, op.Mul(sums, op.Mul(*scales)), a_scale)
