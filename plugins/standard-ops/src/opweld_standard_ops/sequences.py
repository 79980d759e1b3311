"""Operators on sequences of tensors, such as the lists that a loop appends to."""

import onnx

import opweld_native as native
from opweld import Node, Recipe, kernel, require, type_proto

_SEQUENCE_OPS = (
    "SequenceAt",
    "SequenceConstruct",
    "SequenceEmpty",
    "SequenceErase",
    "SequenceInsert",
    "SequenceLength",
)


@kernel(*_SEQUENCE_OPS, "ConcatFromSequence", "SplitToSequence")
def sequence(node: Node) -> Recipe:
    for value in node.operands[:1]:
        kind = type_proto(value)
        element = (kind.sequence_type.elem_type if value.dtype is None else kind).tensor_type.elem_type
        is_numeric = element and onnx.helper.tensor_dtype_to_np_dtype(element) in native.ELEMENT_TYPES
        require(is_numeric, f"{value.name!r} must contain numeric tensors; got ONNX element type {element}")
    return native.standard(node)


KERNELS = [sequence]
