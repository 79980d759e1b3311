"""The operators that produce or consume Python dicts."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from opweld import Array, Implementation, InputError, Node, dims, kernel
from opweld_ml.common import DOMAIN, define_operator, read_class_labels, read_enum

MAX_COLUMNS = 1 << 24
CAST_TYPES = {"TO_FLOAT": np.float32, "TO_INT64": np.int64, "TO_STRING": object}


def _infer_zip_map(node: Node) -> None:
    key = helper.np_dtype_to_tensor_dtype(read_class_labels(node).dtype)
    row = helper.make_map_type_proto(key, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    node.output.declared = helper.make_sequence_type_proto(row)


@kernel(f"{DOMAIN}ZipMap", dtypes=["float32"])
def zip_map(node: Node) -> Implementation:
    from opweld_ml.score_dicts import convert_scores  # noqa: PLC0415 (few models need it)

    labels = read_class_labels(node).tolist()
    return functools.partial(convert_scores, str(node), labels, sorted(labels))  # in ONNX Runtime's order


def _read_vocabulary(node: Node) -> list[Any]:
    return list(node.attrs.get("string_vocabulary") or node.attrs["int64_vocabulary"])


def _infer_dict_vectorizer(node: Node) -> None:
    declared = node.input(0).declared
    if declared is None or not (element := declared.map_type.value_type.tensor_type.elem_type):
        raise ValueError(f"the input must be a map of numbers or strings; got {declared or node.input(0).dtype}")
    key_type = TensorProto.DataType.Name(declared.map_type.key_type)
    if (key_type == "STRING") != bool(node.attrs.get("string_vocabulary")):
        raise ValueError(f"the vocabulary must have the type of the input's keys, which is {key_type}")
    node.output.dtype, node.output.shape = helper.tensor_dtype_to_np_dtype(element), (1, len(_read_vocabulary(node)))


def _to_mapping(argument: Any, node_name: str) -> Mapping[Any, Any]:
    """As in ONNX Runtime, a list of one dict is accepted too."""
    argument = argument[0] if isinstance(argument, list | np.ndarray) and len(argument) == 1 else argument
    if not isinstance(argument, Mapping):
        raise InputError(f"{node_name}: the input must be one dict; got {type(argument).__name__}")
    return argument


@kernel(f"{DOMAIN}DictVectorizer")
def dict_vectorizer(node: Node) -> Implementation:
    vocabulary, dtype, node_name = _read_vocabulary(node), node.output.dtype, str(node)
    template = np.full((1, len(vocabulary)), "" if dtype == "object" else 0, dtype)
    columns: dict[Any, list[int]] = {}
    for column, key in enumerate(vocabulary):
        columns.setdefault(key, []).append(column)

    def convert_dict(argument: Any) -> Array:
        row = template.copy()
        for key, value in _to_mapping(argument, node_name).items():
            for column in columns.get(key, ()):
                try:
                    row[0, column] = value
                except TypeError, ValueError, OverflowError:
                    raise InputError(f"{node_name}: expected a {dtype} for {key!r}; got {value!r}") from None
        return row

    return convert_dict


def _infer_cast_map(node: Node) -> None:
    is_dense = read_enum("map_form", node.attrs["map_form"], ("DENSE", "SPARSE")) == "DENSE"
    if not is_dense and not 0 < node.attrs["max_map"] <= MAX_COLUMNS:
        raise ValueError(f"max_map must be in [1, {MAX_COLUMNS}]; got {node.attrs['max_map']}")
    node.output.dtype = np.dtype(CAST_TYPES[node.attrs["cast_to"]])
    node.output.shape = (1, dims.make_unknown() if is_dense else node.attrs["max_map"])


@kernel(f"{DOMAIN}CastMap")
def cast_map(node: Node) -> Implementation:
    is_dense, width, node_name = node.attrs["map_form"] == "DENSE", node.attrs["max_map"], str(node)
    dtype = CAST_TYPES[node.attrs["cast_to"]]

    def convert_value(value: Any) -> Any:
        if dtype is object:
            return value if isinstance(value, str) else f"{np.float32(value):f}"
        return int(value) if dtype is np.int64 else float(value)

    def cast_values(argument: Any) -> Array:
        items = _to_mapping(argument, node_name)
        padding = "0.f" if dtype is object else 0  # as in ONNX Runtime
        try:
            return np.array(
                [[convert_value(items.get(key, padding)) for key in (sorted(items) if is_dense else range(width))]],
                dtype,
            )
        except (TypeError, ValueError, OverflowError) as error:
            raise InputError(f"{node_name}: each value must convert to {np.dtype(dtype)}: {error}") from None

    return cast_values


OPERATORS = [
    define_operator(f"{DOMAIN}CastMap", _infer_cast_map),
    define_operator(f"{DOMAIN}DictVectorizer", _infer_dict_vectorizer),
    define_operator(f"{DOMAIN}ZipMap", _infer_zip_map),
]
KERNELS = [cast_map, dict_vectorizer, zip_map]
