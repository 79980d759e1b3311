"""The experimental operators that ONNX dropped in opset 10, which files from Caffe2, CNTK and Core ML still hold."""

import numpy as np

from opweld import Builder, Node, Value, require
from opweld_microsoft_ops.mapping import Definition, declare_operator

SLICE_END = 2**62


def _import_affine(op: Builder, node: Node) -> Value:
    return op.Add(op.Mul(node.input(0), node.attrs.get("alpha", 1.0)), node.attrs.get("beta", 0.0))


def _import_image_scaler(op: Builder, node: Node) -> Value:
    x = node.input(0)
    return op.Add(
        op.Mul(x, node.attrs.get("scale", 1.0)), np.array(node.attrs.get("bias", [0]), x.dtype)[:, None, None]
    )


def _import_crop(op: Builder, node: Node) -> Value:
    """`scale` is the height and width of the result, and overrides the bottom and right borders."""
    border = node.attrs.get("border", ())
    require(len(border) == 4 and min(border) >= 0, f"border is {border}; expected 4 non-negative sizes")
    left, top, right, bottom = border
    ends = [-bottom or SLICE_END, -right or SLICE_END]
    if size := node.attrs.get("scale"):
        require(len(size) == 2, f"scale is {size}; expected a height and a width")
        ends = [top + size[0], left + size[1]]
    return op.Slice(node.input(0), [top, left], ends, [2, 3])


def _define_scaled_activation(activation: str) -> Definition:
    def import_activation(op: Builder, node: Node) -> Value:
        scaled = op.Mul(node.input(0), node.attrs.get("beta", 1.0))
        return op.Mul(op.node(activation, [scaled]).output, node.attrs.get("alpha", 1.0))

    return import_activation


_DEFINITIONS: dict[str, Definition] = {
    "Affine": _import_affine,
    "Crop": _import_crop,
    "DynamicSlice": lambda op, node: op.Slice(*node.inputs),
    "ImageScaler": _import_image_scaler,
    "ParametricSoftplus": _define_scaled_activation("Softplus"),
    "Scale": lambda op, node: op.Mul(node.input(0), node.attrs.get("scale", 1.0)),
    "ScaledTanh": _define_scaled_activation("Tanh"),
}
OPERATORS = [declare_operator(name, definition, domain="") for name, definition in _DEFINITIONS.items()]
