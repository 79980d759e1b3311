"""Recipes for Loop and Scan."""

from collections.abc import Sequence

import numpy as np

from opweld import Array, Node, Recipe, Value, require
from opweld_native.recipes import ELEMENT_TYPES


def _require_numeric(values: Sequence[Value], role: str) -> None:
    for value in values:
        require(value.dtype in ELEMENT_TYPES, f"{role} must be a numeric tensor; {value.name!r} is {value.dtype}")


def _make_empty_outputs(scan_outputs: Sequence[Value]) -> list[Array]:
    """The value of each scan output after zero iterations."""
    _require_numeric(scan_outputs, "a scan output")
    shapes = [[size if isinstance(size, int) else 0 for size in value.shape or ()] for value in scan_outputs]
    return [np.empty((0, *shape), value.dtype) for value, shape in zip(scan_outputs, shapes, strict=True)]


def loop(node: Node) -> Recipe:
    """ONNX's Loop."""
    body = node.attrs["body"]
    carried_count = len(body.inputs) - body.captured - 2
    require(carried_count >= 0, f"body must have at least 2 inputs; got {carried_count + 2}")
    require(carried_count < len(body.outputs), f"body must have over {carried_count} outputs; got {len(body.outputs)}")
    empty = _make_empty_outputs(body.outputs[1 + carried_count :])
    return Recipe("loop", {"body": body, "carried": carried_count, "empty": empty})


def scan(node: Node) -> Recipe:
    """ONNX's Scan."""
    body, scan_input_count = node.attrs["body"], node.attrs["num_scan_inputs"]
    carried_count = len(body.inputs) - body.captured - scan_input_count
    input_count, output_count = carried_count + scan_input_count, len(body.outputs)
    require(0 < scan_input_count <= input_count, f"num_scan_inputs must be 1 to {input_count}; got {scan_input_count}")
    require(carried_count <= output_count, f"body must have at least {carried_count} outputs; got {output_count}")
    _require_numeric(node.operands[:input_count], "an input")
    empty = _make_empty_outputs(body.outputs[carried_count:])

    def get_axes_and_directions(side: str, count: int) -> list[tuple[int, int]]:
        axes, directions = (node.attrs.get(f"scan_{side}_{name}") or [0] * count for name in ("axes", "directions"))
        require(
            len(axes) == len(directions) == count,
            f"expected {count} scan_{side}_axes and directions; got {axes} and {directions}",
        )
        return list(zip(axes, directions, strict=True))

    attrs = {
        "inputs": get_axes_and_directions("input", scan_input_count),
        "outputs": get_axes_and_directions("output", len(empty)),
    }
    return Recipe("scan", {"body": body, "carried": carried_count, "empty": empty, **attrs})
