"""A model and its requests, from ONNX text."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx.parser

from opweld.ir.graph import Array, DType
from opweld.ir.types import to_numpy_dtype

DEFAULT_OPSET = 17
IR_VERSION = 10

# Symbolic dimensions take these in turn: small and all different; one; and past a vector's width.
_DEFAULT_SIZES = ((2, 5, 3, 7, 11, 6), (1,), (3, 19, 17, 9, 4, 13))

Feeds = dict[str, Array]
Values = Mapping[str, Any]  # an array, or a function of a random generator and a shape
Sizes = Mapping[str, int]


@dataclass(frozen=True)
class Case:
    model: onnx.ModelProto
    requests: list[Feeds]


def parse(
    text: str | onnx.ModelProto,
    *,
    opset: int = DEFAULT_OPSET,
    values: Values | None = None,
    sizes: Sequence[Sizes] | None = None,
    seed: int = 0,
) -> Case:
    """Make a model from `(inputs) => (outputs) { nodes }`, or take a whole one, and make requests for it.

    Inputs whose names start with a capital become constants. `values` gives an input its array, or a
    function of a random generator and a shape; other inputs are random. Each of `sizes` makes one request.
    """
    model = _parse_model(text, opset)
    values, rng = values or {}, np.random.default_rng(seed)
    if unknown := values.keys() - {item.name for item in model.graph.input}:
        raise ValueError(f"`values` names no input of the graph: {sorted(unknown)}")
    initialized = {item.name for item in model.graph.initializer}
    inputs = [item for item in model.graph.input if item.name not in initialized]
    request_sizes = _choose_sizes(inputs, values, sizes)
    for item in inputs:
        if item.name[0].isupper():
            array = _create_array(item, request_sizes[0], values, rng)
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, item.name))
    feed_inputs = [item for item in inputs if not item.name[0].isupper()]
    del model.graph.input[:]
    model.graph.input.extend(feed_inputs)
    return Case(
        model, [{item.name: _create_array(item, each, values, rng) for item in feed_inputs} for each in request_sizes]
    )


def generate_random_array(rng: np.random.Generator, shape: Sequence[int], dtype: DType) -> Array:
    """Normal floats; bytes over their whole range; 0 or 1 for wider integers, which serve as indices and masks."""
    if dtype.kind in "iu" and dtype.itemsize == 1:
        return np.asarray(rng.integers(0, 256, shape)).astype(dtype)
    if dtype.kind in "iub":
        return np.asarray(rng.integers(0, 2, shape)).astype(dtype)
    return np.asarray(rng.standard_normal(shape)).astype(dtype)


def _parse_model(text: str | onnx.ModelProto, opset: int) -> onnx.ModelProto:
    if isinstance(text, onnx.ModelProto):
        return copy.deepcopy(text)
    if text.lstrip().startswith("<"):
        return onnx.parser.parse_model(text)
    model = onnx.parser.parse_model(f'<ir_version: {IR_VERSION}, opset_import: ["" : {opset}]> test {text}')
    domains = sorted({node.domain for node in model.graph.node} - {""})
    model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in domains)
    return model


def _choose_sizes(inputs: Sequence[onnx.ValueInfoProto], values: Values, sizes: Sequence[Sizes] | None) -> list[Sizes]:
    """The size of each symbolic dimension in each request. A given array fixes those of its input."""
    names: dict[str, None] = {}
    fixed: dict[str, int] = {}
    for item in inputs:
        symbols = [None if dim.HasField("dim_value") else dim.dim_param for dim in item.type.tensor_type.shape.dim]
        names |= {name: None for name in symbols if name is not None}
        if item.name in values and not callable(values[item.name]):
            fixed |= {name: size for name, size in zip(symbols, np.shape(values[item.name]), strict=False) if name}
    if unknown := {name for each in sizes or () for name in each} - names.keys():
        raise ValueError(f"`sizes` names no dimension of an input: {sorted(unknown)}")
    defaults = [{name: each[index % len(each)] for index, name in enumerate(names)} | fixed for each in _DEFAULT_SIZES]
    if sizes:
        return [defaults[0] | dict(each) for each in sizes]
    return list(defaults if names.keys() - fixed.keys() else defaults[:1])


def _create_array(declared: onnx.ValueInfoProto, sizes: Sizes, values: Values, rng: np.random.Generator) -> Array:
    tensor = declared.type.tensor_type
    dtype = to_numpy_dtype(tensor.elem_type)
    shape = tuple(dim.dim_value if dim.HasField("dim_value") else sizes[dim.dim_param] for dim in tensor.shape.dim)
    if declared.name not in values:
        return generate_random_array(rng, shape, dtype)
    value = values[declared.name]
    return np.asarray(value(rng, shape) if callable(value) else value, dtype)
