"""Encoders, which look each element up in a table. Only those with string inputs or outputs take the GIL."""

from typing import Any, NamedTuple

import numpy as np
from onnx.helper import np_dtype_to_tensor_dtype

import opweld_native as native
from opweld import Array, Implementation, Node, RunError, kernel, require
from opweld_ml.common import DOMAIN, NUMERIC_TYPES, define_operator, read_array

LABEL_ENCODER, CATEGORY_MAPPER, ONE_HOT = (
    DOMAIN + name for name in ("LabelEncoder", "CategoryMapper", "OneHotEncoder")
)
LIST_DTYPES = {"string": object, "int64": np.int64, "float": np.float32}


class LookupTable(NamedTuple):
    """Among duplicate keys, the first takes precedence. `values` ends with the default value."""

    keys: Array
    values: Array


def read_table(node: Node) -> LookupTable:
    dtype = node.input(0).dtype
    if (is_mapper := node.op == CATEGORY_MAPPER) or "classes_strings" in node.attrs:  # LabelEncoder version 1
        names = read_array(node, "cats_strings" if is_mapper else "classes_strings", object)
        integers = read_array(node, "cats_int64s", np.int64, len(names)) if is_mapper else np.arange(len(names))
        keys, values = (names[::-1], integers[::-1]) if dtype == "object" else (integers[::-1], names[::-1])
    else:
        keys, values = _read_typed_list(node, "keys"), _read_typed_list(node, "values")
    if len(keys) != len(values):
        raise ValueError(f"expected one value per key; got {len(keys)} keys and {len(values)} values")
    # Integers of any width compare exactly, but the float64 0.1 does not equal the float32 key 0.1.
    if dtype is not None and dtype != keys.dtype and not dtype.kind == keys.dtype.kind == "i":
        raise ValueError(f"the input must have the keys' element type {keys.dtype}; got {dtype}")
    kind = {"O": "string", "i": "int64", "f": "float"}[values.dtype.kind]
    default = np.array(node.attrs.get("default_tensor", node.attrs[f"default_{kind}"]), values.dtype)
    return LookupTable(keys, np.concatenate([values, default.reshape(1)]))


def _read_typed_list(node: Node, prefix: str) -> Array:
    if f"{prefix}_tensor" in node.attrs:
        return read_array(node, f"{prefix}_tensor", None)
    for kind, dtype in LIST_DTYPES.items():
        if f"{prefix}_{kind}s" in node.attrs:
            return read_array(node, f"{prefix}_{kind}s", dtype)
    raise ValueError(f"expected {prefix}_tensor, {prefix}_strings, {prefix}_int64s or {prefix}_floats; got none")


def _read_categories(node: Node) -> Array:
    has_strings, dtype = bool(len(node.attrs.get("cats_strings", ()))), node.input(0).dtype
    categories = read_array(node, "cats_strings", object) if has_strings else read_array(node, "cats_int64s", np.int64)
    if not len(categories) or dtype not in (None, *(["object"] if has_strings else NUMERIC_TYPES)):
        raise ValueError(f"expected cats_strings for strings, else cats_int64s; got no categories for {dtype}")
    return categories


def _infer_labels(node: Node) -> None:
    node.output.dtype, node.output.shape = read_table(node).values.dtype, node.input(0).shape


def _infer_one_hot(node: Node) -> None:
    shape, category_count = node.input(0).shape, len(_read_categories(node))
    node.output.dtype, node.output.shape = np.dtype(np.float32), None if shape is None else (*shape, category_count)


def _to_integer_keys(keys: Array) -> Array:
    """Maps floats to their float64 bit patterns, with a canonical zero and a canonical NaN."""
    if keys.dtype.kind != "f":
        return keys
    return np.where(np.isnan(keys), np.nan, keys.astype(np.float64) + 0.0).view(np.int64)


def build_index(keys: Array) -> dict[Any, int]:
    return {key: index for index, key in reversed(list(enumerate(_to_integer_keys(keys).tolist())))}


def index_categories(node: Node) -> dict[str, int]:
    """The output column of each of a OneHotEncoder's `cats_strings`. Among duplicates, the last takes precedence."""
    return {category: index for index, category in enumerate(node.attrs["cats_strings"])}


def make_unknown_category_error(node_name: str, text: str) -> RunError:
    return RunError(f"{node_name}: the input {text!r} is not one of cats_strings, and zeros is 0")


def import_extension() -> Any:
    from opweld_ml import _kernels  # noqa: PLC0415 (few models need it)

    return _kernels


@kernel(LABEL_ENCODER, CATEGORY_MAPPER)
def label_encoder(node: Node) -> Implementation:
    keys, values = read_table(node)
    if keys.dtype == object:
        indices, find = build_index(keys), import_extension().find_strings
        return lambda x: np.asarray(values.take(find(indices, x)), values.dtype)
    if node.input(0).dtype not in (*NUMERIC_TYPES, "int16") or values.dtype == object or values.itemsize < 2:
        find = build_index(keys).get
        return lambda x: values.take([find(key, -1) for key in _to_integer_keys(x).ravel().tolist()]).reshape(x.shape)
    unique_keys, first_indices = np.unique(_to_integer_keys(keys), return_index=True)
    value_bytes, dtype = values[[*first_indices, -1]].view(np.uint8), np_dtype_to_tensor_dtype(values.dtype)
    return native.from_capsule(import_extension().make_label_encoder(unique_keys, value_bytes, values.itemsize, dtype))


@kernel(ONE_HOT)
def one_hot_encoder(node: Node) -> Implementation:
    reversed_categories = _read_categories(node)[::-1]  # among duplicates, the last takes precedence
    category_count, allows_unknown, node_name = len(reversed_categories), bool(node.attrs["zeros"]), str(node)
    if reversed_categories.dtype != object:
        require(node.input(0).dtype, "the input's element type must be known at load; got none")
        unique_keys, indices = np.unique(reversed_categories, return_index=True)
        arguments = unique_keys, category_count - 1 - indices, category_count, allows_unknown
        return native.from_capsule(import_extension().make_one_hot_encoder(*arguments))
    columns, encode_one_hot = index_categories(node), import_extension().encode_one_hot

    def encode_strings(x: Array) -> Any:
        try:
            return encode_one_hot(columns, category_count, allows_unknown, x)
        except KeyError as error:
            raise make_unknown_category_error(node_name, *error.args) from None

    return encode_strings


OPERATORS = [
    define_operator(LABEL_ENCODER, _infer_labels),
    define_operator(CATEGORY_MAPPER, _infer_labels),
    define_operator(ONE_HOT, _infer_one_hot),
]
KERNELS = [label_encoder, one_hot_encoder]
