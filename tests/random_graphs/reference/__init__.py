"""Runs a graph in float64 with NumPy: unperturbed, or with the errors that the accuracy contract allows.

An operator is a function of a `Rounding`, the node's inputs and its attributes.
"""

from typing import NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from random_graphs.reference import elementwise, layers, movement, windows
from random_graphs.reference.rounding import Rounding

OPERATORS = elementwise.OPERATORS | layers.OPERATORS | movement.OPERATORS | windows.OPERATORS
_DISCONTINUOUS_OPS = {"Floor", "Ceil", "Round", "Sign", "Equal", "Greater", "Less"}
_SELECTION_OPS = {*movement.OPERATORS, "Relu", "Abs", "Neg", "Clip", "Min", "Max", "Where", "Identity"} - {
    "Shape",
    "Size",
}
_ARITHMETIC_OPS = {"Add", "Sub", "Mul", "Div", "Sqrt"}


class Result(NamedTuple):
    array: np.ndarray
    is_exact: bool = True  # no injected error has reached it
    undefined: str = ""  # the reason, if ONNX leaves the value undefined


def _to_float64(array):
    return array.astype(np.float64) if array.dtype.kind == "f" else array


class Reference:
    def __init__(self, graph, opset):
        self._opset = opset
        self._inputs, self._outputs = ([item.name for item in items] for items in (graph.input, graph.output))
        self._constants = {item.name: Result(_to_float64(numpy_helper.to_array(item))) for item in graph.initializer}
        self._nodes = [
            (node.op_type, [*node.input], [*node.output], self._read_attributes(node)) for node in graph.node
        ]
        # Values whose last bit reaches a discontinuous operator, and values that reach an output unchanged.
        self._rounding_sensitive, self._copied_to_output = set(), set(self._outputs)
        for op, inputs, outputs, attrs in reversed(self._nodes):
            is_sensitive = op in _DISCONTINUOUS_OPS or (
                op == "Cast" and helper.tensor_dtype_to_np_dtype(attrs["to"]).kind != "f"
            )
            if is_sensitive or (
                op in _SELECTION_OPS | _ARITHMETIC_OPS and self._rounding_sensitive.intersection(outputs)
            ):
                self._rounding_sensitive.update(inputs)
            if op in _SELECTION_OPS and self._copied_to_output.intersection(outputs):
                self._copied_to_output.update(inputs)

    def _read_attributes(self, node):
        def decode_attribute(attr):
            value = helper.get_attribute_value(attr)
            if attr.type == attr.GRAPH:
                return Reference(value, self._opset)
            if attr.type == attr.TENSOR:
                return _to_float64(numpy_helper.to_array(value))
            return value.decode() if attr.type == attr.STRING else value

        attrs = {attr.name: decode_attribute(attr) for attr in node.attribute}
        if node.op_type.endswith("Softmax") and self._opset < 13:
            attrs["flattens"] = True
        return attrs

    def run_graph(self, feeds, dtype, error_seed=None):
        """Returns a `Result` per output. With `error_seed`, each node adds an error that the contract allows."""
        with np.errstate(all="ignore"):
            return self._run_nodes(
                Rounding(dtype, error_seed), {}, [Result(_to_float64(feeds[name])) for name in self._inputs]
            )

    def _run_nodes(self, rounding, outer, arguments):
        values = outer | self._constants | dict(zip(self._inputs, arguments, strict=True))
        for op, inputs, outputs, attrs in self._nodes:
            operands = [values[name] for name in inputs if name]
            undefined = next((item.undefined for item in operands if item.undefined), "")
            if op == "If":
                results = attrs["then_branch" if operands[0].array else "else_branch"]._run_nodes(rounding, values, [])
            elif op == "Loop":
                trip_count, condition, *results = operands
                for iteration in range(trip_count.array):
                    condition, *results = attrs["body"]._run_nodes(
                        rounding, values, [Result(np.array(iteration)), condition, *results]
                    )
            else:
                is_exact, is_sensitive = all(item.is_exact for item in operands), outputs[0] in self._rounding_sensitive
                is_strict = is_exact and is_sensitive and op in _ARITHMETIC_OPS
                rounding.start_node(is_strict, is_exact and (is_sensitive or outputs[0] in self._copied_to_output))
                arrays = OPERATORS[op](rounding, *(values[name].array if name else None for name in inputs), **attrs)
                state = is_exact and not rounding.has_error, undefined or rounding.undefined
                arrays = map(np.asarray, arrays if isinstance(arrays, list) else [arrays])
                results = [Result(rounding.round_to_dtype(x) if x.dtype.kind == "f" else x, *state) for x in arrays]
            values.update(zip(outputs, results, strict=False))
        return [values[name] for name in self._outputs]
