"""Tensor operators that exporters emit for opsets without a standard equivalent."""

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from opweld import Array, Builder, Node, Operator, RunError, Value, kernel, like_first_input, require
from opweld_microsoft_ops.mapping import (
    Definition,
    cast_like,
    cast_to_float32,
    declare_operator,
    get_standard_attributes,
    import_as_standard,
)
from opweld_microsoft_ops.signatures import FLOAT


def _import_cdist(op: Builder, node: Node) -> Value:
    """|a - b|² = |a|² - 2 a·b + |b|², which rounding may take below 0."""
    metric, a, b = node.attrs.get("metric", "sqeuclidean"), node.input(0), node.input(1)
    require(metric in ("sqeuclidean", "euclidean"), f"metric is {metric!r}; expected 'sqeuclidean' or 'euclidean'")
    squared_norms = op.Add(op.ReduceSumSquare(a, [1]), op.ReduceSumSquare(b, [1], keepdims=0))
    squared_distances = op.Relu(op.Gemm(a, b, squared_norms, alpha=-2.0, transB=1))
    return squared_distances if metric == "sqeuclidean" else op.Sqrt(squared_distances)


def _compute_crop_coordinates(op: Builder, node: Node, axis: int) -> tuple[Value, Value]:
    """The source pixel of each output row (axis 0) or column (axis 1), and whether it is inside the image.

    The order of operations is ONNX Runtime's, since the last bit decides at the border and between two pixels.
    """
    max_coordinate = op.Cast(op.Sub(op.Gather(op.Shape(node.input(0)), axis + 2), 1), to=TensorProto.FLOAT)
    count = op.Cast(op.Gather(node.input(3), axis), to=TensorProto.FLOAT)
    start, end = (op.Gather(cast_to_float32(op, node.input(1)), [index], axis=1) for index in (axis, axis + 2))
    indices, last_index = op.Range(np.float32(0), count, 1.0), op.Sub(count, 1.0)
    stride = op.Div(op.Mul(op.Sub(end, start), max_coordinate), last_index)
    first = op.Mul(start, max_coordinate)
    coordinates = op.Where(op.Equal(indices, 0.0), first, op.Add(first, op.Mul(indices, stride)))
    coordinates = op.Where(op.Equal(indices, last_index), op.Mul(end, max_coordinate), coordinates)
    center = op.Mul(op.Mul(op.Add(start, end), 0.5), max_coordinate)
    coordinates = op.Unsqueeze(op.Where(op.Greater(count, 1.0), coordinates, center), [2 - axis])
    is_inside = op.And(op.GreaterOrEqual(coordinates, 0.0), op.LessOrEqual(coordinates, max_coordinate))
    return op.Where(is_inside, coordinates, 0.0), is_inside


def _import_crop_and_resize(op: Builder, node: Node) -> Value:
    """A region is (y1, x1, y2, x2), where 0 and 1 are the centers of the first and the last pixel."""
    images, mode = node.input(0), node.attrs.get("mode", "bilinear").lower()
    require(mode in ("bilinear", "nearest"), f"mode is {mode!r}; expected 'bilinear' or 'nearest'")
    (y, y_inside), (x, x_inside) = (_compute_crop_coordinates(op, node, axis) for axis in (0, 1))
    height, width = (op.Gather(op.Shape(images), axis) for axis in (2, 3))
    pixels = op.Flatten(op.Transpose(images, perm=[0, 2, 3, 1]), axis=3)
    row_offsets = op.Mul(op.Reshape(op.Cast(node.input(2), to=TensorProto.INT64), [-1, 1, 1]), height)

    def gather_pixels(rows: Value, columns: Value) -> Value:
        rows, columns = (op.Cast(item, to=TensorProto.INT64) for item in (rows, columns))
        return op.Gather(pixels, op.Add(op.Mul(op.Add(row_offsets, rows), width), columns))

    def sample_axis(coordinates: Value, sample: Callable[[Value], Value]) -> Value:
        lower, upper = op.Floor(coordinates), op.Ceil(coordinates)
        fraction = op.Sub(coordinates, lower)
        if mode == "nearest":  # a tie rounds up, not to even
            return sample(op.Where(op.Less(fraction, 0.5), lower, upper))
        base = sample(lower)
        return op.Add(base, op.Mul(op.Sub(sample(upper), base), cast_like(op, op.Unsqueeze(fraction, [3]), images)))

    samples = sample_axis(y, lambda rows: sample_axis(x, lambda columns: gather_pixels(rows, columns)))
    is_inside = op.Unsqueeze(op.And(y_inside, x_inside), [3])
    return op.Transpose(op.Where(is_inside, samples, node.attrs.get("extrapolation_value", 0.0)), perm=[0, 3, 1, 2])


def _import_unfold_tensor(op: Builder, node: Node) -> Value:
    x, rank = node.input(0), len(node.input(0).known_shape())
    axis, size, step = node.attrs.get("dim", -1), node.attrs.get("size", 0), node.attrs.get("step", 1)
    require(-rank <= axis < rank, f"dim is {axis}; the rank of the input is {rank}")
    require(min(size, step) > 0, f"size is {size} and step is {step}; expected positive numbers")
    axis %= rank
    # At least one window, so that Gather reports an axis that is shorter than `size`.
    starts = op.Range(0, op.Max(op.Sub(op.Gather(op.Shape(x), axis), size - 1), 1), step)
    windows = op.Gather(x, op.Add(op.Unsqueeze(starts, [1]), np.arange(size)), axis=axis)
    return op.Transpose(windows, perm=[*range(axis + 1), *range(axis + 2, rank + 1), axis + 1])


def _import_grid_sample(op: Builder, node: Node) -> Value:
    mode = node.attrs.get("mode", "bilinear").removeprefix("bi")
    return op.GridSample(*node.inputs, **get_standard_attributes(node, "GridSample") | {"mode": mode})


def _import_range(op: Builder, node: Node) -> Value:
    return op.Range(node.input(0), node.input(1), node.optional(2) or np.ones((), node.input(0).dtype))


def _import_unique(op: Builder, node: Node) -> list[Value]:
    values, _, inverse_indices, counts = op.node("Unique", node.inputs, {"sorted": 0}, 4).outputs
    return [values, inverse_indices, counts][: len(node.outputs)]


@kernel("com.microsoft.Inverse", dtypes=FLOAT)
def numpy_inverse(node: Node) -> Callable[[Array], Array]:
    node_label = str(node)
    require(not node.attrs, f"the attributes {sorted(node.attrs)} are not supported")
    require(
        len(node.inputs) == len(node.outputs) == 1,
        f"expected 1 input and 1 output; got {len(node.inputs)} and {len(node.outputs)}",
    )

    def invert(x: Array) -> Array:
        try:
            return np.linalg.inv(x.astype(float)).astype(x.dtype)
        except np.linalg.LinAlgError as error:
            raise RunError(f"{node_label}: {error}") from None

    return invert


_DEFINITIONS: dict[str, Definition] = {
    "CDist": _import_cdist,
    "CropAndResize": _import_crop_and_resize,
    "ExpandDims": lambda op, node: op.Unsqueeze(
        node.input(0), op.Reshape(op.Cast(node.input(1), to=TensorProto.INT64), [1])
    ),
    "GatherND": lambda op, node: op.GatherND(node.input(0), op.Cast(node.input(1), to=TensorProto.INT64)),
    "GridSample": _import_grid_sample,
    "Pad": lambda op, node: op.Pad(
        node.input(0), op.Reshape(node.input(1), [-1]), node.optional(2), mode=node.attrs.get("mode")
    ),
    "Range": _import_range,
    "Trilu": import_as_standard,
    "UnfoldTensor": _import_unfold_tensor,
    "Unique": _import_unique,
}
OPERATORS = [declare_operator(name, definition) for name, definition in _DEFINITIONS.items()]
INVERSE = Operator("com.microsoft.Inverse", infer=like_first_input)
