"""The near misses that change the value of one constant or attribute."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from opweld.ir.graph import Array
from opweld.ir.operators import decode_attribute
from opweld.testing.cases import Case

Edit = Callable[[Case], None]
Edits = Iterator[tuple[str, Edit]]

MIN_WEIGHT_COUNT = 5
MAX_INCREMENTED_MAGNITUDE = 16
# These select an element type, a random sequence or a training mode, or repeat a shape.
FIXED_ATTRIBUTES = frozenset(
    """to dtype stash_type saturate output_dtype output_datatype precision softmax_precision seed momentum training_mode
    num_outputs hidden_size num_scan_inputs""".split()
)
STRING_CHOICES = (
    ("none", "tanh"),
    ("SAME_UPPER", "SAME_LOWER"),
    ("half_pixel", "asymmetric", "align_corners"),
    ("forward", "reverse"),
    ("LEFT", "RIGHT"),
    ("constant", "edge", "reflect"),
    ("nearest", "linear"),
    ("DCR", "CRD"),
    ("floor", "ceil", "round_prefer_floor"),
    ("add", "mul", "min", "max"),
)


def change_constants(case: Case) -> Edits:
    graph = case.model.graph
    # Nothing validates the sizes and indices that an operator of another domain reads.
    unvalidated = {name for node in graph.node if node.domain for name in node.input}
    for index, tensor in enumerate(graph.initializer):
        array = numpy_helper.to_array(tensor)
        for variant in _vary_array(array) if array.dtype.kind == "f" or tensor.name not in unvalidated else ():
            yield _describe_constant(tensor.name, variant), functools.partial(_set_initializer, index, variant)
    for index, node in enumerate(graph.node):
        for attribute in node.attribute if node.op_type in ("Constant", "ConstantOfShape") else ():
            value = decode_attribute(attribute)
            is_tensor = isinstance(value, onnx.TensorProto)
            array = numpy_helper.to_array(value) if is_tensor else np.asarray(value)
            for variant in _vary_array(array) if array.dtype.kind == "f" or node.output[0] not in unvalidated else ():
                new_value = numpy_helper.from_array(variant) if is_tensor else variant.tolist()
                edit = functools.partial(_set_attribute, index, attribute.name, new_value)
                yield _describe_constant(node.output[0], variant), edit


def change_attributes(case: Case) -> Edits:
    """Includes the attributes that the graph leaves at their defaults."""
    for index, node in enumerate(case.model.graph.node):
        for name, value in _collect_attributes(node, case.model).items():
            if node.op_type == "Constant" or name in FIXED_ATTRIBUTES or (node.domain and not isinstance(value, float)):
                continue
            for variant in _vary_attribute(name, value):
                description = f"the {node.op_type} that produces {node.output[0]!r} has {name}={variant!r}"
                yield description, functools.partial(_set_attribute, index, name, variant)


def _collect_attributes(node: onnx.NodeProto, model: onnx.ModelProto) -> dict[str, Any]:
    attributes = {item.name: decode_attribute(item) for item in node.attribute}
    opset = max((item.version for item in model.opset_import if not item.domain), default=0)
    if node.domain or not onnx.defs.has(node.op_type, opset):
        return attributes
    declared = onnx.defs.get_schema(node.op_type, opset).attributes
    defaults = {
        name: decode_attribute(item.default_value) for name, item in declared.items() if item.default_value.type
    }
    window = attributes.get("kernel_shape", ())
    if "Conv" in node.op_type:
        attributes.pop("kernel_shape", None)  # it must equal the shape of the weights
        window = window or next((item.dims[2:] for item in model.graph.initializer if item.name in node.input[1:2]), ())
    if window and attributes.get("auto_pad", "NOTSET") == "NOTSET":
        implied = {"strides": [1] * len(window), "dilations": [1] * len(window), "pads": [0] * 2 * len(window)}
        defaults |= {name: value for name, value in implied.items() if name in declared}
    return defaults | attributes


def _vary_attribute(name: str, value: Any) -> list[Any]:
    if isinstance(value, float):
        return [_change_float(value)]
    if isinstance(value, int):
        if "axis" in name or name in ("start", "end"):
            return [value + 1, value - 1]
        return [1 - value if value in (0, 1) and name != "group" else value + 1]
    if isinstance(value, str):
        if name == "reduction" and value == "none":
            return ["add"]
        return [other for choices in STRING_CHOICES if value in choices for other in choices if other != value]
    if not isinstance(value, list) or not value or not isinstance(value[0], int | float):
        return []
    if name == "perm":
        return [[*value[:axis], value[axis + 1], value[axis], *value[axis + 2 :]] for axis in range(len(value) - 1)]
    return [variant.tolist() for variant in _vary_array(np.asarray(value))[: 2 if name == "axes" else 1]]


def _vary_array(array: Array) -> list[Array]:
    """Copies of `array` with another last element. Random weights have none, as no rule depends on their values."""
    if not array.size or array.dtype.kind not in "biuf":
        return []
    last = array.flat[-1].item()
    if array.dtype.kind == "f":
        is_random = (
            array.size >= MIN_WEIGHT_COUNT
            and np.unique(array).size > 0.9 * array.size
            and (array != array.round()).all()
        )
        elements = [] if is_random else [_change_float(last)]
    elif array.dtype.kind == "b":
        elements = [not last]
    else:
        limits = np.iinfo(array.dtype)
        elements = [element for element in (last + 1, last - 1) if limits.min <= element <= limits.max]
    variants = [array.copy() for _ in elements]
    for variant, element in zip(variants, elements, strict=True):
        variant.flat[-1] = element
    return variants


def _change_float(value: float) -> float:
    """A nonzero value that is far enough from `value` to show in the outputs, even for an epsilon or a mask."""
    if not abs(value) <= MAX_INCREMENTED_MAGNITUDE:
        return 2.0 if value > 0 else -2.0
    return value + 1 if value >= 0 else value - 1


def _describe_constant(name: str, array: Array) -> str:
    return f"{'the last element of ' if array.size > 1 else ''}the constant {name!r} is {array.flat[-1]}"


def _set_initializer(index: int, array: Array, miss: Case) -> None:
    tensor = miss.model.graph.initializer[index]
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def _set_attribute(index: int, name: str, value: Any, miss: Case) -> None:
    node = miss.model.graph.node[index]
    attribute = next((item for item in node.attribute if item.name == name), None) or node.attribute.add()
    attribute.CopyFrom(helper.make_attribute(name, value))
