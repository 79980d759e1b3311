"""Checks a node against ONNX's schema, so that no attribute or input is ignored."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opweld import Node, UnsupportedError, schema_of

SCALAR_TYPES: dict[str, type | tuple[type, ...]] = {"INT": int, "FLOAT": (int, float), "STRING": str}
ELEMENT_TYPES = {f"{kind}S": python_type for kind, python_type in SCALAR_TYPES.items()}
# Attributes that state the same thing in different element types.
ALTERNATIVES = [
    ("classlabels_strings", "classlabels_ints", "classlabels_int64s"),
    ("keys_tensor", "keys_strings", "keys_int64s", "keys_floats", "classes_strings"),
    ("values_tensor", "values_strings", "values_int64s", "values_floats", "classes_strings"),
    ("imputed_value_floats", "imputed_value_int64s"),
    ("string_vocabulary", "int64_vocabulary"),
    *((name, f"{name}_as_tensor") for name in ("base_values", "nodes_values", "class_weights", "target_weights")),
]


@functools.cache
def _get_attribute_types(op: str) -> dict[str, str]:
    schema = schema_of(op)
    assert schema
    types = {name: item.type.name for name, item in schema.attributes.items()}  # type: ignore[attr-defined]
    return types | {"classes_strings": "STRINGS"} if schema.name == "LabelEncoder" else types  # of version 1


@functools.lru_cache(maxsize=256)
def _find_alternatives(op: str, names: tuple[str, ...]) -> list[tuple[str, ...]]:
    """The groups of alternatives that have more than one of the attributes `names`."""
    groups = [*ALTERNATIVES, ("cats_strings", "cats_int64s")] if op.endswith(".OneHotEncoder") else ALTERNATIVES
    return [group for group in groups if len(set(group).intersection(names)) > 1]


def _get_element_type(value: Any) -> type | None:
    """The type of a non-empty list's first element."""
    is_list = type(value) is list or (isinstance(value, Sequence) and not isinstance(value, str))
    return type(value[0]) if is_list and len(value) else None


@functools.lru_cache(maxsize=256)
def _check_attribute_types(op: str, signature: tuple[tuple[str, type, type | None], ...]) -> str | None:
    """Takes each attribute's name, type and element type. Returns the first name that `op` does not have."""
    for name, actual, element_type in signature:
        if (kind := _get_attribute_types(op).get(name)) is None:
            return name
        if (
            not issubclass(actual, SCALAR_TYPES[kind])
            if kind in SCALAR_TYPES
            else issubclass(actual, (int, float, str))
        ):
            raise ValueError(f"{name} must have the type {kind}; got {actual.__name__}")
        if element_type and kind in ELEMENT_TYPES and not issubclass(element_type, ELEMENT_TYPES[kind]):
            raise ValueError(f"{name} must have the type {kind}; got a list of {element_type.__name__}")
    return None


def check_schema(node: Node) -> None:
    schema = schema_of(node.op)
    assert schema
    if not schema.min_input <= len(node.operands) == len(node.inputs) <= schema.max_input:
        raise ValueError(
            f"expected {schema.min_input} inputs; got {len(node.inputs)} inputs, {len(node.operands)} named"
        )
    if len(node.outputs) != schema.max_output:
        raise ValueError(f"expected {schema.max_output} outputs; got {len(node.outputs)}")
    signature = tuple([(name, type(value), _get_element_type(value)) for name, value in node.attrs.items()])
    if (unknown := _check_attribute_types(node.op, signature)) is not None:
        expected = sorted(_get_attribute_types(node.op))
        raise UnsupportedError(f"{node} has the unknown attribute {unknown!r}; expected one of {expected}")
    for group in _find_alternatives(node.op, tuple(node.attrs)):
        present = [name for name in group if isinstance(value := node.attrs.get(name, ()), np.ndarray) or len(value)]
        if len(present) > 1:
            raise UnsupportedError(f"{node} must have at most one of {list(group)}; got {present}")
