"""Helpers shared by the operators. The loader converts their ValueErrors to ModelErrors."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto

from opweld import Array, Builder, ModelError, Node, Operator, Value, dims
from opweld_ml.validation import check_schema

DOMAIN = "ai.onnx.ml."
POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # indexed by TreeEnsemble's enum values
NUMERIC_TYPES = ("float32", "float64", "int64", "int32")
WINITZKI_A = 0.147  # the constant of the inverse erf that ONNX's reference and ONNX Runtime use for PROBIT
ZERO_THRESHOLD = 1e-7  # SOFTMAX_ZERO excludes scores whose magnitude is at most this


def define_operator(
    name: str, infer: Callable[..., Any] | None = None, definition: Callable[..., Any] | None = None
) -> Operator:
    """An Operator whose `infer` or `definition` first checks the node against ONNX's schema."""

    def call_checked(function: Callable[..., Any], *arguments: Any) -> Any:
        check_schema(arguments[-1])
        return function(*arguments)

    return Operator(name, definition and partial(call_checked, definition), infer and partial(call_checked, infer))


@contextlib.contextmanager
def convert_to_model_error(node: Node) -> Iterator[None]:
    """For attributes that are read after loading, when a kernel is built."""
    try:
        yield
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"{node} is malformed: {error}") from None


def read_array(node: Node, name: str, dtype: Any = np.float32, count: int | None = None) -> Array:
    array = np.array(node.attrs.get(f"{name}_as_tensor", node.attrs.get(name, ())), dtype).ravel()
    if count is not None and len(array) != count:
        raise ValueError(f"{name} has {len(array)} elements; expected {count}")
    return array


def read_enum(attribute: str, value: str | int, names: tuple[str, ...]) -> str:
    """Returns the enum member that `value` specifies by name or by index."""
    if value not in (*names, *range(len(names))):
        raise ValueError(f"{attribute} must be one of {', '.join(names)}; got {value!r}")
    return value if isinstance(value, str) else names[value]


def read_class_labels(node: Node) -> Array:
    for kind, dtype in ("strings", object), ("ints", np.int64), ("int64s", np.int64):
        if len(labels := read_array(node, f"classlabels_{kind}", dtype)):
            return labels
    raise ValueError("a classlabels attribute must list at least 1 label; got no class labels")


def get_numeric_input(node: Node) -> Value:
    x = node.input(0)
    if x.dtype is not None and x.dtype not in (*NUMERIC_TYPES, "float16"):
        raise ValueError(f"the input's element type must be float16 or one of {NUMERIC_TYPES}; got {x.dtype}")
    return x


def infer_predictions(node: Node, score_count: int, labels: Array | None = None, dtype: Any = np.float32) -> None:
    """Infers scores of shape [rows, score_count], preceded by labels for a classifier. A vector counts as one row."""
    shape = get_numeric_input(node).shape
    if shape is not None and len(shape) not in (1, 2):
        raise ValueError(f"the input must be a vector or a matrix; got rank {len(shape)}")
    rows = dims.make_unknown() if shape is None else shape[0] if len(shape) == 2 else 1
    node.outputs[-1].dtype, node.outputs[-1].shape = dtype and np.dtype(dtype), (rows, score_count)
    if labels is not None:
        node.output.dtype, node.output.shape = labels.dtype, (rows,)


def to_float32(op: Builder, x: Value) -> Value:
    return x if x.dtype == "float32" else op.Cast(x, to=TensorProto.FLOAT)


def to_matrix(op: Builder, x: Value) -> Value:
    """A vector becomes a matrix of one row."""
    return op.Expand(x, [1, 1]) if x.rank is None else op.Unsqueeze(x, [0]) if x.rank == 1 else x


def gather_labels(op: Builder, class_indices: Value, labels: Array) -> Value:
    return class_indices if labels.tolist() == list(range(len(labels))) else op.Gather(labels, class_indices)


def apply_post_transform(op: Builder, scores: Value, transform: str) -> Value:
    match read_enum("post_transform", transform, POST_TRANSFORMS):
        case "SOFTMAX":
            return op.Softmax(scores)
        case "LOGISTIC":
            return op.Sigmoid(scores)
        case "SOFTMAX_ZERO":
            return op.Softmax(op.Where(op.LessOrEqual(op.Abs(scores), ZERO_THRESHOLD), -np.inf, scores))
        case "PROBIT":
            x = op.Sub(op.Mul(scores, 2.0), 1.0)
            log = op.Log(op.Mul(op.Sub(1.0, x), op.Add(x, 1.0)))
            center = op.Add(op.Mul(log, 0.5), 2 / (np.pi * WINITZKI_A))
            # sqrt(m^2 - l) - m cancels for scores near 0.5, where l is small; the rationalized form does not.
            scaled_log = op.Mul(log, -1 / WINITZKI_A)
            root = op.Sqrt(op.Add(op.Mul(center, center), scaled_log))
            square = op.Where(op.Greater(center, 0.0), op.Div(scaled_log, op.Add(root, center)), op.Sub(root, center))
            return op.Mul(op.Sign(x), op.Sqrt(op.Mul(op.Abs(square), 2.0)))
    return scores
