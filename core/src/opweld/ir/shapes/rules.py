"""Output types and shapes of the common operators, and of those that compute with dimensions."""

from collections.abc import Callable, Sequence

import numpy as np
import onnx

from opweld.errors import Decline, require
from opweld.ir import dims
from opweld.ir.dims import Dim, Shape
from opweld.ir.graph import DType, Node, Value
from opweld.ir.operators import like_first_input

Rule = Callable[[Node], None]
RULES: dict[str, Rule] = {}

UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid
    HardSwish LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin Sinh Softplus Softsign
    Sqrt Swish Tan Tanh ThresholdedRelu""".split()
ARITHMETIC = "Add Sub Mul Div Pow Mod Min Max Sum Mean PRelu BitShift BitwiseAnd BitwiseOr BitwiseXor".split()
PREDICATES = "And Or Xor Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf".split()
ELEMENTWISE = frozenset([*UNARY, *ARITHMETIC, *PREDICATES, "Cast", "Where"])
REDUCTIONS = [f"Reduce{kind}" for kind in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()]

BOOL, INT64 = np.dtype(bool), np.dtype(np.int64)
SLICE_TO_END = 2**31 - 1  # exporters write this or more for "to the end"
INT_MAX_VALUES = (2**31 - 1, 2**63 - 1)


def _register_rule(*ops: str) -> Callable[[Rule], Rule]:
    def add_rule(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return add_rule


def _set_output(node: Node, shape: Sequence[Dim], dtype: DType | None = None) -> None:
    node.output.dtype = dtype or node.input(0).dtype
    node.output.shape = tuple(shape)


def _get_input_shape(node: Node, index: int = 0) -> Shape:
    return node.input(index).known_shape()


def _require_ints(value: Value) -> list[int]:
    ints = value.ints
    if ints is None:
        raise Decline(f"{value.name!r} is not a constant integer tensor")
    return ints


def _require_items(value: Value) -> Shape:
    """The elements of a shape tensor; unknown dimensions where only its length is known."""
    if value.items is not None:
        return value.items
    (length,) = value.known_shape()
    if not isinstance(length, int) or length > 64:
        raise Decline(f"the shape tensor has length {length}; expected a static length of at most 64")
    return tuple(dims.make_unknown() for _ in range(length))


def _normalize_axis(axis: int, rank: int) -> int:
    return range(rank)[axis]


RULES.update(dict.fromkeys([*UNARY, "Softmax", "LogSoftmax", "Trilu", "CumSum"], like_first_input))


@_register_rule("LayerNormalization", "BatchNormalization")
def _infer_normalization(node: Node) -> None:
    require(len(node.outputs) == 1, "expected 1 output, without mean and variance")
    like_first_input(node)


@_register_rule(*ARITHMETIC, *PREDICATES, "Where")
def _infer_broadcasting(node: Node) -> None:
    node.output.dtype = BOOL if node.op in PREDICATES else node.input(node.op == "Where").dtype
    shapes = [value.shape for value in node.operands if value.shape is not None]
    if len(shapes) == len(node.inputs):
        node.output.shape = dims.broadcast_shapes(*shapes)


@_register_rule("Cast")
def _infer_cast(node: Node) -> None:
    require(node.attrs["to"] in onnx.helper.get_all_tensor_dtypes(), "`to` is not an ONNX element type")
    node.output.dtype = onnx.helper.tensor_dtype_to_np_dtype(node.attrs["to"])
    node.output.shape = node.input(0).shape


def infer_matmul_shape(a: Shape, b: Shape) -> Shape:
    return dims.broadcast_shapes(a[:-2], b[:-2]) + a[-2:-1] + (b[-1:] if len(b) > 1 else ())


@_register_rule("MatMul")
def _infer_matmul(node: Node) -> None:
    _set_output(node, infer_matmul_shape(_get_input_shape(node), _get_input_shape(node, 1)))


@_register_rule("Gemm")
def _infer_gemm(node: Node) -> None:
    a = _get_input_shape(node)
    rows = a[:-2] + a[-1:] if node.attrs["transA"] and len(a) > 1 else a[:-1]
    _set_output(node, (*rows, _get_input_shape(node, 1)[not node.attrs["transB"]]))


@_register_rule("Shape")
def _infer_shape_op(node: Node) -> None:
    _set_output(node, [len(_get_input_shape(node)[node.attrs["start"] : node.attrs.get("end")])], INT64)


@_register_rule("Transpose")
def _infer_transpose(node: Node) -> None:
    shape = _get_input_shape(node)
    perm = node.attrs.setdefault("perm", list(range(len(shape)))[::-1])
    require(sorted(perm) == list(range(len(shape))), "`perm` is not a permutation of the input axes")
    _set_output(node, [shape[axis] for axis in perm])


@_register_rule("Reshape")
def _infer_reshape(node: Node) -> None:
    _set_output(node, dims.infer_reshape(node.input(0).shape, _require_items(node.input(1)), node.attrs["allowzero"]))


@_register_rule("Flatten")
def _infer_flatten(node: Node) -> None:
    shape, axis = _get_input_shape(node), node.attrs["axis"]
    _set_output(node, (dims.multiply_dims(shape[:axis]), dims.multiply_dims(shape[axis:])))


@_register_rule("Unsqueeze")
def _infer_unsqueeze(node: Node) -> None:
    shape, axes = list(_get_input_shape(node)), _require_ints(node.input(1))
    for axis in sorted([_normalize_axis(axis, len(shape) + len(axes)) for axis in axes]):
        shape.insert(axis, 1)
    _set_output(node, shape)


@_register_rule("Squeeze")
def _infer_squeeze(node: Node) -> None:
    shape, axes = _get_input_shape(node), node.optional(1)
    node.output.dtype = node.input(0).dtype
    if axes is not None and _require_ints(axes):
        squeezed_axes = {_normalize_axis(axis, len(shape)) for axis in _require_ints(axes)}
        _set_output(node, [dim for axis, dim in enumerate(shape) if axis not in squeezed_axes])
    elif dims.static(shape) is not None:
        _set_output(node, [dim for dim in shape if dim != 1])


@_register_rule("Concat")
def _infer_concat(node: Node) -> None:
    """An input that is empty along the axis may have any other sizes, so those are ignored."""
    axis, shapes = node.attrs["axis"], [value.known_shape() for value in node.operands]
    require(len({len(shape) for shape in shapes}) == 1, "expected inputs of equal rank")
    nonempty_shapes = [shape for shape in shapes if dims.is_nonnegative(shape[axis] - 1)]
    result = []
    for column in zip(*(nonempty_shapes or shapes), strict=True):
        if nonempty_shapes or len(set(column)) == 1:
            result.append(next((dim for dim in column if isinstance(dim, int)), column[0]))
        else:
            result.append(dims.derive_symbol("concat", column, tuple(shape[axis] for shape in shapes)))
    result[axis] = dims.add_sizes([shape[axis] for shape in shapes])
    _set_output(node, result)


@_register_rule("Gather")
def _infer_gather(node: Node) -> None:
    shape = _get_input_shape(node)
    axis = _normalize_axis(node.attrs["axis"], len(shape))
    _set_output(node, shape[:axis] + _get_input_shape(node, 1) + shape[axis + 1 :])


@_register_rule("Expand")
def _infer_expand(node: Node) -> None:
    _set_output(node, dims.broadcast_shapes(_get_input_shape(node), _require_items(node.input(1))))


@_register_rule("ConstantOfShape")
def _infer_constant_of_shape(node: Node) -> None:
    _set_output(node, _require_items(node.input(0)), node.attrs.get("value", np.float32(0)).dtype)


@_register_rule("Range")
def _infer_range(node: Node) -> None:
    start, limit, step = (node.input(index).items for index in range(3))
    length = limit[0] - start[0] if start and limit and step == (1,) else -1
    _set_output(node, [length if dims.is_nonnegative(length) else dims.make_unknown()])


def to_python_slice(size: int, start: int, end: int, step: int) -> slice:
    """ONNX's slice as Python's: for a negative `step`, `start` is clamped and an `end` of INT_MAX is unbounded."""
    if step > 0:
        return slice(start, end, step)
    return slice(max(start, -size), None if end in INT_MAX_VALUES else end, step)


def _compute_slice_size(size: Dim, start: Dim, end: Dim, step: int) -> Dim:
    if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
        return len(range(size)[to_python_slice(size, start, end, step)])
    if start == 0 and step == 1 and dims.is_nonnegative(end):
        return size if isinstance(end, int) and end >= SLICE_TO_END else dims.compute_min(size, end)
    return dims.derive_symbol("slice", size, start, end, step)


@_register_rule("Slice")
def _infer_slice(node: Node) -> None:
    shape, starts, ends = list(_get_input_shape(node)), _require_items(node.input(1)), _require_items(node.input(2))
    axes = _require_ints(node.input(3)) if node.optional(3) else range(len(starts))
    steps = _require_ints(node.input(4)) if node.optional(4) else [1] * len(starts)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        shape[axis] = _compute_slice_size(shape[axis], start, end, step)
    _set_output(node, shape)


@_register_rule(*REDUCTIONS)
def _infer_reduce(node: Node) -> None:
    shape = _get_input_shape(node)
    axes = {_normalize_axis(axis, len(shape)) for axis in _require_ints(node.input(1))} if node.optional(1) else set()
    if not axes and not node.attrs["noop_with_empty_axes"]:
        axes = set(range(len(shape)))
    keep_dims = node.attrs["keepdims"]
    _set_output(node, [1 if axis in axes else dim for axis, dim in enumerate(shape) if keep_dims or axis not in axes])


def _get_window_attributes(node: Node, count: int) -> tuple[list[int], list[int], list[int]]:
    """The strides, dilations and pads along `count` axes."""
    require(not node.attrs["auto_pad"].startswith("SAME"), "with `auto_pad` SAME, the pads depend on the input size")
    strides, dilations = (node.attrs.get(name) or [1] * count for name in ("strides", "dilations"))
    pads = None if node.attrs["auto_pad"] == "VALID" else node.attrs.get("pads")
    return strides, dilations, pads or [0] * 2 * count


@_register_rule("Conv")
def _infer_convolution(node: Node) -> None:
    (batch, _, *sizes), (channels, _, *window) = _get_input_shape(node), _get_input_shape(node, 1)
    count = len(sizes)
    strides, dilations, pads = _get_window_attributes(node, count)
    require(min(strides) > 0, "expected positive `strides`")
    spans = (sizes[i] + pads[i] + pads[i + count] - (window[i] - 1) * dilations[i] - 1 for i in range(count))
    axes = zip(spans, strides, strict=True)
    _set_output(node, [batch, channels, *(dims.floor_divide(span, stride) + 1 for span, stride in axes)])


def _compute_pooled_size(size: Dim, span: int, stride: int, before: int, after: int, ceil_mode: int) -> Dim:
    last_start = size + before + after - span
    if stride == 1 and (not ceil_mode or after < span):
        return last_start + 1
    if not isinstance(size, int) or not isinstance(last_start, int):
        return dims.derive_symbol("pool", size, span, stride, before, after, ceil_mode)
    count = (-(-last_start // stride) if ceil_mode or last_start < 0 else last_start // stride) + 1
    return count - (ceil_mode and count > 0 and (count - 1) * stride >= size + before)


@_register_rule("MaxPool", "AveragePool", "LpPool")
def _infer_pool(node: Node) -> None:
    """The window may exceed the padded input by less than one stride."""
    (batch, channels, *sizes), window = _get_input_shape(node), node.attrs["kernel_shape"]
    strides, dilations, pads = _get_window_attributes(node, len(sizes))
    require(min(strides) > 0, "expected positive `strides`")
    spans = [(taps - 1) * dilation + 1 for taps, dilation in zip(window, dilations, strict=True)]
    axes = zip(sizes, spans, strides, pads[: len(sizes)], pads[len(sizes) :], strict=True)
    counts = [_compute_pooled_size(*axis, node.attrs["ceil_mode"]) for axis in axes]
    require(
        not any(isinstance(count, int) and count < 0 for count in counts), "`kernel_shape` exceeds the padded input"
    )
    _set_output(node, [batch, channels, *counts])
    for indices in node.outputs[1:]:
        indices.dtype, indices.shape = INT64, node.output.shape


@_register_rule("ConvTranspose")
def _infer_transposed_convolution(node: Node) -> None:
    (batch, _, *sizes), (_, filters, *window) = _get_input_shape(node), _get_input_shape(node, 1)
    count = len(sizes)
    require("output_shape" not in node.attrs, "with `output_shape`, the pads depend on the input size")
    strides, dilations, pads = _get_window_attributes(node, count)
    output_padding = node.attrs.get("output_padding") or [0] * count
    unpadded_sizes = (
        (sizes[i] - 1) * strides[i] + (window[i] - 1) * dilations[i] + 1 + output_padding[i] for i in range(count)
    )
    _set_output(
        node,
        [batch, filters * node.attrs["group"], *(n - pads[i] - pads[i + count] for i, n in enumerate(unpadded_sizes))],
    )


@_register_rule("Pad")
def _infer_pad(node: Node) -> None:
    shape, pads = list(_get_input_shape(node)), _require_ints(node.input(1))
    axes = _require_ints(node.input(3)) if node.optional(3) else range(len(shape))
    require(len(pads) == 2 * len(axes) and min(pads, default=0) >= 0, "expected 2 non-negative `pads` per axis")
    for axis, before, after in zip(axes, pads, pads[len(axes) :], strict=False):
        shape[axis] += before + after
    _set_output(node, shape)


@_register_rule("Resize")
def _infer_resize(node: Node) -> None:
    if sizes := node.optional(3):
        require(node.attrs["keep_aspect_ratio_policy"] == "stretch", "expected keep_aspect_ratio_policy=stretch")
        shape, target_sizes = list(_get_input_shape(node)), _require_items(sizes)
        for axis, size in zip(node.attrs.get("axes") or range(len(shape)), target_sizes, strict=True):
            shape[axis] = size
        _set_output(node, shape)
        return
    require(node.optional(2) and "axes" not in node.attrs, "expected `scales` for every axis")
    require(node.attrs["coordinate_transformation_mode"] != "tf_crop_and_resize", "tf_crop_and_resize depends on `roi`")
    scales = node.input(2).known_constant().tolist()
    require(node.input(2).rank == 1 and set(scales) <= {1, 2, 4, 8}, "expected `scales` of 1, 2, 4 or 8")
    _set_output(node, [dim * int(scale) for dim, scale in zip(_get_input_shape(node), scales, strict=True)])


@_register_rule("STFT")
def _infer_stft(node: Node) -> None:
    """PyTorch exports real signals without their last axis, which ONNX's inference rejects."""
    require(len(_get_input_shape(node)) == 2, "expected a signal of rank 2")
    (length,) = _require_items(node.input(3)) if node.optional(3) else _get_input_shape(node, 2)
    bins = dims.floor_divide(length, 2) + 1 if node.attrs["onesided"] else length
    _set_output(node, [_get_input_shape(node)[0], dims.make_unknown(), bins, 2])


@_register_rule("Attention")
def _infer_attention(node: Node) -> None:
    """ONNX's inference treats an unknown size as 0."""
    query, key, value = (node.input(index) for index in range(3))
    for output, source in zip(node.outputs, (query, key, value, query), strict=False):
        output.dtype, output.shape = source.dtype, tuple(dims.make_unknown() for _ in range(4))
    node.output.shape = None
    if query.shape and value.shape and query.rank == value.rank == 4:
        _set_output(node, (*query.shape[:3], value.shape[3]))
    elif query.shape and value.shape and (heads := node.attrs.get("kv_num_heads", 0)) > 0:
        _set_output(
            node, (*query.shape[:2], dims.floor_divide(value.shape[-1], heads) * node.attrs.get("q_num_heads", 0))
        )
