"""Graphs that differ from a fusion's pattern in one small way. Some are not valid: the caller finds out."""

import copy
import random
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from opweld.ir.graph import Array
from opweld.testing.cases import Case
from opweld.testing.value_edits import Edit, Edits, change_attributes, change_constants

MAX_EDITS_PER_KIND = 8
MAX_VALUE_EDITS = 64


@dataclass(frozen=True)
class NearMiss(Case):
    must_run: bool  # no shape has changed, so an error is not the graph's fault


def near_misses(case: Case, max_value_edits: int = MAX_VALUE_EDITS) -> Iterator[tuple[str, NearMiss]]:
    """Each comes with a description, and one request. A large graph gets a fixed sample of each kind.

    `max_value_edits` is the size of the samples of changed constants and of changed attributes.
    """
    for kind in (
        _expose_intermediates,
        _add_consumers,
        _swap_operands,
        _vary_broadcasts,
        _convert_to_float64,
        _zero_dimensions,
        _remove_static_info,
        change_constants,
        change_attributes,
    ):
        edits = list(kind(case))
        limit = max_value_edits if kind in (change_constants, change_attributes) else MAX_EDITS_PER_KIND
        for description, apply_edit in random.Random(0).sample(edits, min(len(edits), limit)):
            must_run = kind in (_expose_intermediates, _add_consumers, _convert_to_float64, _remove_static_info)
            miss = NearMiss(copy.deepcopy(case.model), [dict(case.requests[0])], must_run)
            del miss.model.graph.value_info[:]
            for output in miss.model.graph.output:
                output.ClearField("type")
            apply_edit(miss)
            yield description, miss


def _list_intermediates(case: Case) -> list[str]:
    outputs = {item.name for item in case.model.graph.output}
    names = (name for node in case.model.graph.node if node.op_type != "Constant" for name in node.output)
    return [name for name in names if name and name not in outputs]


def _expose_intermediates(case: Case) -> Edits:
    for name in _list_intermediates(case):

        def apply_edit(miss: Case, name: str = name) -> None:
            miss.model.graph.output.add(name=name)

        yield f"{name!r} is an output too", apply_edit


def _add_consumers(case: Case) -> Edits:
    for name in _list_intermediates(case):

        def apply_edit(miss: Case, name: str = name) -> None:
            miss.model.graph.node.append(helper.make_node("Tile", [name, f"{name}/ones"], [f"{name}/read"]))
            miss.model.graph.node.insert(-1, helper.make_node("Shape", [name], [f"{name}/shape"]))
            miss.model.graph.node.insert(-1, helper.make_node("Sign", [f"{name}/shape"], [f"{name}/ones"]))
            miss.model.graph.output.add(name=f"{name}/read")

        yield f"{name!r} has another consumer", apply_edit


def _swap_operands(case: Case) -> Edits:
    for index, node in enumerate(case.model.graph.node):
        if len(node.input) == 2 and node.input[0] != node.input[1] and node.op_type not in ("Reshape", "Gather"):

            def apply_edit(miss: Case, index: int = index) -> None:
                miss.model.graph.node[index].input.reverse()

            yield f"the operands of the {node.op_type} that produces {node.output[0]!r} are swapped", apply_edit


def _get_operands(case: Case) -> dict[str, Array]:
    constants = {item.name: numpy_helper.to_array(item) for item in case.model.graph.initializer}
    return constants | case.requests[0]


def _set_operand(miss: Case, name: str, array: Array) -> None:
    graph = miss.model.graph
    for item in graph.initializer:
        if item.name == name:
            item.CopyFrom(numpy_helper.from_array(array, name))
    for declared in graph.input:
        if declared.name == name:
            old = declared.type.tensor_type.shape.dim
            pairs = zip(old[::-1], miss.requests[0][name].shape[::-1], array.shape[::-1], strict=False)
            trailing_dims = [dim.dim_param or size if size == before else size for dim, before, size in pairs][::-1]
            shape = [*array.shape[: array.ndim - len(trailing_dims)], *trailing_dims]
            declared.type.CopyFrom(helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(array.dtype), shape))
            miss.requests[0][name] = array


def _set_operands(arrays: dict[str, Array]) -> Edit:
    def apply_edit(miss: Case) -> None:
        for name, array in arrays.items():
            _set_operand(miss, name, array)

    return apply_edit


def _vary_broadcasts(case: Case) -> Edits:
    operands = {name: array for name, array in _get_operands(case).items() if array.dtype != np.int64}
    rank = max((array.ndim for array in operands.values()), default=0)
    for name, array in operands.items():
        variants = [array.take([0], axis) for axis, size in enumerate(array.shape) if size > 1]
        expanded = array.reshape((1,) * (rank - array.ndim) + array.shape)
        for variant in (*variants, np.stack([expanded, np.flip(expanded)])):
            yield f"{name!r} has the shape {list(variant.shape)}", _set_operands({name: variant})


def _convert_to_float64(case: Case) -> Edits:
    def apply_edit(miss: Case) -> None:
        floats = {name: array for name, array in _get_operands(miss).items() if array.dtype == np.float32}
        _set_operands({name: array.astype(np.float64) for name, array in floats.items()})(miss)
        for attr in (attr for node in miss.model.graph.node for attr in node.attribute):
            if attr.t.data_type == TensorProto.FLOAT:
                attr.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attr.t).astype(np.float64)))
            elif attr.name == "value_float":
                attr.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(np.array(attr.f, np.float64))))
            elif attr.name == "to" and attr.i == TensorProto.FLOAT:
                attr.i = TensorProto.DOUBLE

    yield "float32 is float64", apply_edit


def _zero_dimensions(case: Case) -> Edits:
    """Dimensions of one size are emptied together: as they are in the model, and declared as 0."""
    request = case.requests[0]
    for size in sorted({size for array in request.values() for size in array.shape[:-1] or array.shape} - {0, 1}):
        empty = {
            name: array[tuple(slice(0 if each == size else None) for each in array.shape)]
            for name, array in request.items()
            if size in array.shape
        }
        yield f"dimensions of {size} are declared empty", _set_operands(empty)
        if all(dim.dim_value != size for item in case.model.graph.input for dim in item.type.tensor_type.shape.dim):

            def apply_edit(miss: Case, empty: dict[str, Array] = empty) -> None:
                miss.requests[0].update(empty)

            yield f"dimensions of {size} are empty", apply_edit


def _remove_static_info(case: Case) -> Edits:
    """Makes a value's `shape` or `constant` None."""
    for index, declared in enumerate(case.model.graph.input):

        def clear_shape(miss: Case, index: int = index) -> None:
            miss.model.graph.input[index].type.tensor_type.ClearField("shape")

        yield f"{declared.name!r} declares no shape", clear_shape
    for index, constant in enumerate(case.model.graph.initializer):

        def convert_to_input(miss: Case, index: int = index) -> None:
            graph, item = miss.model.graph, miss.model.graph.initializer[index]
            graph.input.append(helper.make_tensor_value_info(item.name, item.data_type, item.dims))
            miss.requests[0][item.name] = numpy_helper.to_array(item)
            del graph.initializer[index]

        yield f"{constant.name!r} is an input, not a constant", convert_to_input
