"""Reshape(x, Concat(Gather(Shape(x), 0), ...))  ->  Reshape(x, [0, ...])
Concat(Mul(Gather(Shape(y), 1), 2), ...)        ->  Dimensions(earliest values with those sizes)

Either way no inner value is read for its shape any more, which would keep it from being fused.
"""

import functools

import numpy as np
import onnx

import opweld_native as native
from opweld import ELEMENTWISE, Builder, Context, Node, Operator, Recipe, Value, dims, kernel

MAX_FACTORS = 5

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_EPILOGUE_OPS = {*ELEMENTWISE, "BatchNormalization"}
_TYPES = frozenset(map(np.dtype, native.ELEMENT_TYPES))

Origins = dict[dims.Dim, tuple[Value, int]]  # where each size is first seen, as a value and its axis


def _define_dimensions(op: Builder, node: Node) -> Value:
    def compute_term(coefficient: int, *source_axes: int) -> Value:
        pairs = zip(source_axes[::2], source_axes[1::2], strict=True)
        sizes = [op.Shape(node.input(index), start=axis, end=axis + 1) for index, axis in pairs]
        return functools.reduce(op.Mul, sizes, Value.of(np.array([coefficient], np.int64)))

    items = [functools.reduce(op.Add, [compute_term(*parts) for parts in item]) for item in node.attrs["items"]]
    return op.Squeeze(items[0], [0]) if node.attrs["scalar"] else op.Concat(*items, axis=0)


def _infer_dimensions(node: Node) -> None:
    node.output.dtype = np.dtype(np.int64)
    node.output.shape = () if node.attrs["scalar"] else (len(node.attrs["items"]),)

    def compute_term(coefficient: int, *source_axes: int) -> dims.Dim:
        pairs = zip(source_axes[::2], source_axes[1::2], strict=True)
        return coefficient * dims.multiply_dims(node.input(index).known_shape()[axis] for index, axis in pairs)

    if all(value.shape is not None for value in node.operands):
        node.output.items = tuple(sum(compute_term(*parts) for parts in item) for item in node.attrs["items"])


DIMENSIONS = Operator(
    "Dimensions", _define_dimensions, _infer_dimensions, inputs=["*values"], attributes=["items", "scalar"]
)


@kernel("Dimensions")
def dimensions(node: Node) -> Recipe:
    return native.dimensions(**node.attrs)


def simplify_shape_arithmetic(context: Context) -> None:
    for node in context.graph.nodes():
        if node.op == "Reshape" and node.attached and node.input(1).constant is None:
            target = dims.reshape_target(node.input(0).shape, node.output.shape)
            if target is not None and node.input(1).items is not None:
                context.replace(node, context.op.Reshape(node.input(0), target), "constant_target")
    origins: Origins = {}
    for value in context.graph.inputs:
        _record_origins(value, origins)
    results, convolved = {}, set[Value]()
    for node in context.graph.nodes():
        # Only values that come earlier are origins, or a size could be read from what is computed from it.
        if node.output.items and _has_tensor_consumer(node.output):
            results[node] = _build_dimensions(context.op, node.output, origins)
        # A convolution's sizes are read after its normalization and activation, which can then fuse with it.
        if node.op in _CONVOLUTIONS:
            convolved.add(node.output)
        elif node.op in _EPILOGUE_OPS and not convolved.isdisjoint(node.operands):
            convolved.add(node.output)
            for dim in node.output.shape or ():
                if dim in origins and origins[dim][0] in convolved.intersection(node.operands):
                    del origins[dim]
        for value in node.outputs:
            _record_origins(value, origins)
    for node, result in reversed(results.items()):
        if result is not None and node.attached:
            context.replace(node, result, "dimensions")


def _has_tensor_consumer(value: Value) -> bool:
    return value.is_output or any(user.output.items is None for user in value.users)


def _record_origins(value: Value, origins: Origins) -> None:
    for axis, dim in enumerate(value.shape or ()):
        if isinstance(dim, dims.Expr) and dim not in origins and value.items is None and value.dtype in _TYPES:
            origins[dim] = (value, axis)


def _build_dimensions(op: Builder, value: Value, origins: Origins) -> Value | None:
    sources: dict[Value, int] = {}
    items = []
    for item in value.items or ():
        terms = []
        products: list[tuple[list[dims.Dim], int]] = [
            ([*map(dims.make_symbol, names)], n) for names, n in dims.get_terms(item)
        ]
        if any(factor not in origins for factors, _ in products for factor in factors):
            products = [([item], 1)]
        for factors, coefficient in products:
            if len(factors) > MAX_FACTORS or any(factor not in origins for factor in factors):
                return None
            found = [origins[factor] for factor in factors]
            source_axes = [(sources.setdefault(source, len(sources)), axis) for source, axis in found]
            terms.append((coefficient, *(number for pair in source_axes for number in pair)))
        items.append(tuple(terms))
    if not sources:
        return None
    result = op.Dimensions(*sources, items=tuple(items), scalar=value.rank == 0)
    return result if value.dtype == np.int64 else op.Cast(result, to=onnx.TensorProto.INT32)
