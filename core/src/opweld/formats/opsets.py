"""Brings a node of any supported opset to the newest, so that plugins know one meaning per operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

from opweld.errors import UnsupportedError
from opweld.ir.builder import Builder
from opweld.ir.graph import Value
from opweld.ir.operators import get_default_attrs
from opweld.ir.shapes.rules import REDUCTIONS

MIN_OPSET = 7


@dataclass
class RawNode:
    """A node in the file's opset, before the upgrade."""

    op: str
    inputs: list[Any]
    attrs: dict[str, Any]
    outputs: int
    name: str

    def build_outputs(self, op: Builder) -> Sequence[Value]:
        return op.node(self.op, self.inputs, self.attrs, self.outputs, self.name).outputs


# Attributes that became inputs: the opset in which they did, and the inputs after the first, in order.
_MOVED_TO_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys(REDUCTIONS, (18, ("axes",))),
    **dict.fromkeys(["ReduceSum", "Squeeze", "Unsqueeze"], (13, ("axes",))),
    "Clip": (11, ("min", "max")),
    "Dropout": (12, ("ratio",)),
    "Pad": (11, ("pads", "value")),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "TopK": (10, ("k",)),
}


def upgrade_node(op: Builder, raw_node: RawNode, opset: int) -> Sequence[Value]:
    """Build the node; returns its outputs."""
    since, names = _MOVED_TO_INPUTS.get(raw_node.op, (0, ()))
    if opset < since:
        moved = [raw_node.attrs.pop(name, None) for name in names]
        raw_node.inputs = [*raw_node.inputs[:1], *([moved] if raw_node.op == "TopK" else moved)]
    if raw_node.op == "Clip":
        _fill_clip_bounds(raw_node)
    since, upgrader = _UPGRADERS.get(raw_node.op, (0, None))
    results = upgrader(op, raw_node, opset) if upgrader and opset < since else None
    return results or raw_node.build_outputs(op)


def _fill_clip_bounds(raw_node: RawNode) -> None:
    """An omitted bound defaults to the type's finite limit, so infinities are clamped."""
    dtype = raw_node.inputs[0].dtype if raw_node.inputs and raw_node.inputs[0] else None
    if dtype is not None and dtype.name in ("float16", "float32", "float64"):
        low, high = [*raw_node.inputs[1:], None, None][:2]
        raw_node.inputs[1:3] = [
            np.finfo(dtype).min if low is None else low,
            np.finfo(dtype).max if high is None else high,
        ]


def _upgrade_softmax(op: Builder, raw_node: RawNode, _opset: int) -> Sequence[Value] | None:
    x, axis = raw_node.inputs[0], raw_node.attrs.setdefault("axis", 1)
    if axis == -1 or axis + 1 == x.rank:
        return None
    rows = op.node(raw_node.op, [op.Flatten(x, axis=axis)], {"axis": -1}, name=raw_node.name).output
    return [op.Reshape(rows, op.Shape(x), allowzero=1)]


def _upgrade_split(_op: Builder, raw_node: RawNode, _opset: int) -> None:
    if not any(sizes is not None for sizes in raw_node.inputs[1:]):
        raw_node.attrs["num_outputs"] = raw_node.outputs


def _upgrade_resize(op: Builder, raw_node: RawNode, opset: int) -> Sequence[Value] | None:
    if opset >= 11:  # an empty tensor stood for an omitted input
        raw_node.inputs[1:] = [None if value and value.shape == (0,) else value for value in raw_node.inputs[1:]]
        return None
    x, scales = (
        raw_node.inputs[0],
        Value.of(np.array(raw_node.attrs["scales"], np.float32)) if opset < 9 else raw_node.inputs[1],
    )
    mode = raw_node.attrs.get("mode", "nearest").replace("bilinear", "linear")
    attrs = {"mode": mode, "coordinate_transformation_mode": "asymmetric"}
    # Resize rounded up on the axes that shrink, and down on the others.
    if raw_node.op == "Resize" and mode == "nearest" and (scales.constant is None or (scales.constant < 1).any()):
        x = op.node(
            "Resize", [x, None, op.Min(scales, 1.0)], attrs | {"nearest_mode": "ceil"}, name=raw_node.name
        ).output
        scales = op.Max(scales, 1.0)
    return op.node("Resize", [x, None, scales], attrs | {"nearest_mode": "floor"}, name=raw_node.name).outputs


def _upgrade_one_hot(op: Builder, raw_node: RawNode, _opset: int) -> None:
    """A negative index was out of range; now it counts from the end."""
    indices, depth = (op.Cast(value, to=onnx.TensorProto.INT64) for value in raw_node.inputs[:2])
    raw_node.inputs[0] = op.Where(op.Less(indices, 0), op.Squeeze(depth), indices)


def _upgrade_dropout(op: Builder, raw_node: RawNode, _opset: int) -> Sequence[Value]:
    """The mask had the type of the data."""
    y, *mask = raw_node.build_outputs(op)
    return [y, *(op.CastLike(value, y) for value in mask)]


def _upgrade_cast(op: Builder, raw_node: RawNode, opset: int) -> None:
    """Saturating to a float8 that has no infinity converted infinity to NaN."""
    x, *like = raw_node.inputs
    target = like[0].dtype if like else onnx.helper.tensor_dtype_to_np_dtype(raw_node.attrs["to"])
    if opset >= 19 and target is not None and target.itemsize == 1 and target.name.endswith("fnuz"):
        x_f64 = op.Cast(x, to=onnx.TensorProto.DOUBLE)
        raw_node.inputs[0] = op.Where(op.IsInf(x_f64), np.float64("nan"), x_f64)


def _upgrade_scatter(_op: Builder, raw_node: RawNode, _opset: int) -> None:
    raw_node.op = "ScatterElements"


def _upgrade_batch_normalization(op: Builder, raw_node: RawNode, _opset: int) -> Sequence[Value] | None:
    if raw_node.outputs > 1:
        raise UnsupportedError(f"BatchNormalization node {raw_node.name!r} is in training mode, which needs opset 14")
    if raw_node.attrs.pop("spatial", 1):
        return None
    x, scale, bias, mean, variance = raw_node.inputs
    deviation = op.Sqrt(op.Add(variance, raw_node.attrs.get("epsilon", 1e-5)))
    return [op.Add(op.Mul(op.Div(op.Sub(x, mean), deviation), scale), bias)]


def _upgrade_group_normalization(op: Builder, raw_node: RawNode, _opset: int) -> None:
    """Scale and bias were per group, and are now per channel."""
    repeats = op.Div(op.Shape(raw_node.inputs[0], start=1, end=2), [raw_node.attrs["num_groups"]])
    raw_node.inputs[1:] = [
        op.Reshape(op.Expand(op.Unsqueeze(value, [1]), repeats), [-1]) for value in raw_node.inputs[1:]
    ]


def _upgrade_dft(_op: Builder, raw_node: RawNode, _opset: int) -> None:
    raw_node.inputs = [*[*raw_node.inputs, None][:2], raw_node.attrs.pop("axis", 1)]


def _upgrade_grid_sample(_op: Builder, raw_node: RawNode, _opset: int) -> None:
    raw_node.attrs["mode"] = raw_node.attrs.get("mode", "linear").removeprefix("bi")


def _upgrade_roi_align(_op: Builder, raw_node: RawNode, _opset: int) -> None:
    raw_node.attrs["coordinate_transformation_mode"] = "output_half_pixel"


def _upgrade_hamming_window(_op: Builder, raw_node: RawNode, _opset: int) -> None:
    raw_node.attrs |= {"alpha": 25 / 46, "beta": 21 / 46} if "alpha" in get_default_attrs(raw_node.op) else {}


def _upgrade_scan(_op: Builder, raw_node: RawNode, _opset: int) -> None:
    raise UnsupportedError(f"Scan node {raw_node.name!r} is of opset 8; Scan needs opset 9 or later")


_UPGRADERS: dict[str, tuple[int, Callable[[Builder, RawNode, int], Sequence[Value] | None] | None]] = {
    **dict.fromkeys(["Softmax", "LogSoftmax", "Hardmax"], (13, _upgrade_softmax)),
    "BatchNormalization": (14, _upgrade_batch_normalization),
    "Cast": (24, _upgrade_cast),
    "CastLike": (24, _upgrade_cast),
    "DFT": (20, _upgrade_dft),
    "Dropout": (10, _upgrade_dropout),
    "GridSample": (20, _upgrade_grid_sample),
    "GroupNormalization": (21, _upgrade_group_normalization),
    "HammingWindow": (29, _upgrade_hamming_window),
    "OneHot": (11, _upgrade_one_hot),
    "Resize": (13, _upgrade_resize),
    "RoiAlign": (16, _upgrade_roi_align),
    "Scan": (9, _upgrade_scan),
    "Scatter": (11, _upgrade_scatter),
    "Split": (18, _upgrade_split),
    "Upsample": (11, _upgrade_resize),
}
