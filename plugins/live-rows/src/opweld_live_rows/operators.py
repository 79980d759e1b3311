"""The operators that select and move live rows. A row set is a bool tensor [batch, tokens]."""

import numpy as np

import opweld_native as native
from opweld import Node, Operator, Recipe, dims, kernel
from opweld_native import rows
from opweld_native.attention import MASK_TENSOR_NAMES, Masks


def _infer_row_set(node: Node) -> None:
    for output in node.outputs:
        output.dtype, output.shape = np.dtype(bool), (dims.make_unknown(), dims.make_unknown())


def _infer_flag(node: Node) -> None:
    node.output.dtype, node.output.shape = np.dtype(bool), ()


OPERATORS = [
    Operator(
        "VisibleKeys",
        infer=_infer_row_set,
        inputs=["sizes", *(f"{name}?" for name in MASK_TENSOR_NAMES), "queries?"],
        attributes=["fill?", "dropped?", "margin?", "floor?", "blind?", "blind_gives_nan?"],
    ),
    Operator("MarkRows", infer=_infer_row_set, inputs=["numbers", "sizes"]),
    Operator("UniteRows", infer=_infer_row_set, inputs=["*sets"], attributes=["blind"]),
    Operator("Exceeds", infer=_infer_flag, inputs=["*values"], attributes=["bound"]),
    Operator("MoveRows", inputs=["x", "had?", "wanted?"], attributes=["axis"]),
]


@kernel("VisibleKeys", dtypes=["int64"])
def visible_keys(node: Node) -> Recipe:
    attrs = dict(node.attrs)
    tensors = {name: node.optional(name) for name in MASK_TENSOR_NAMES}
    masks = Masks(**tensors, fill=attrs.pop("fill", None), dropped=attrs.pop("dropped", None))
    return rows.visible_keys(node.input("sizes"), masks, node.optional("queries"), **attrs)


@kernel("MarkRows", dtypes=["int64", "int32"])
def mark_rows(node: Node) -> Recipe:
    return rows.mark_rows(node.input("numbers"), node.input("sizes"))


@kernel("UniteRows", dtypes=["bool"])
def unite_rows(node: Node) -> Recipe:
    count = len(node.operands) - node.attrs["blind"]
    return rows.unite_rows(node.operands[:count], node.operands[count:])


@kernel("Exceeds", dtypes=["float32"])
def exceeds(node: Node) -> Recipe:
    return rows.exceeds(node.operands, node.attrs["bound"])


@kernel("MoveRows", dtypes=native.ELEMENT_TYPES)
def move_rows(node: Node) -> Recipe:
    return rows.move_rows(node.input("x"), node.optional("had"), node.optional("wanted"), node.attrs["axis"])


KERNELS = [visible_keys, mark_rows, unite_rows, exceeds, move_rows]
