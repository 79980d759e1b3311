"""f(x), in float16 or bfloat16  ->  Cast(f(Cast(x, float32))), with no casts between two such nodes

Every fusion and kernel then applies. Inputs, outputs and embedding tables keep their types.
A graph without weights has little to gain, and keeps every rounding.
"""

import math

import numpy as np
import onnx

from opweld import Context, Node, Recipe, Value, schema_of

FLOAT16_TYPES = ("float16", "bfloat16")
FLOAT = onnx.TensorProto.FLOAT
# GELU patterns match these constants, so their 16-bit roundings are restored to float32 precision.
GELU_CONSTANTS = (math.sqrt(2), math.sqrt(0.5), math.sqrt(2 / math.pi), 0.044715, 1.702)
# These depend on the element type or the bit pattern, or do not read their input's elements.
UNCONVERTED_OPS = ("BitCast", "EyeLike", "Shape", "Size")
# These only move elements, so casts around them would cost more than they do.
MOVEMENT_OPS = ("Concat", "Expand", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
# A one-ulp change can flip these operators' outputs, so their inputs keep the model's 16-bit rounding.
DISCONTINUOUS_OPS = """ArgMax ArgMin Ceil Equal Floor Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Mod NonZero
    Round Sign TopK Unique""".split()


def _is_16_bit_float(value: Value | None) -> bool:
    dtype = value.dtype if value else None
    return dtype is not None and dtype.itemsize == 2 and dtype.name in FLOAT16_TYPES  # `name` is slow


def _has_weights(node: Node) -> bool:
    if node.op == "FC":  # a quantized layer, which is imported between casts
        source = node.input("x").producer
        return source is not None and source.op == "Cast" and _is_16_bit_float(source.input(0))
    is_conv, reads_matrix = node.op.startswith("Conv"), node.op in ("MatMul", "Gemm", "Gather", "Transpose")
    constants = [value for value in node.operands if value.constant is not None and _is_16_bit_float(value)]
    return any(is_conv or (reads_matrix and value.rank == 2) for value in constants)


def upcast_model(context: Context) -> None:
    if any(map(_has_weights, context.graph.nodes())):
        _upcast_graph(context, skip_rounding=True)


def upcast_each_node(context: Context) -> None:
    _upcast_graph(context, skip_rounding=False)


def _upcast_graph(context: Context, skip_rounding: bool) -> None:
    nodes = [node for node in context.graph.nodes() if any(map(_is_16_bit_float, (*node.inputs, *node.outputs)))]
    upcaster = _Upcaster(context, skip_rounding)
    for node in nodes:
        has_only_tensors = all(value.dtype is not None for value in (*node.operands, *node.outputs))
        if node.attached and has_only_tensors and schema_of(node.op) and not node.list_bodies():
            upcaster.visit_node(node)


class _Upcaster:
    def __init__(self, context: Context, skip_rounding: bool) -> None:
        self._skip_rounding = skip_rounding
        self._context = context
        self._op = context.op
        self._f32_values: dict[Value, Value] = {}
        self._upcast_outputs: set[Value] = set()  # the 16-bit outputs of upcast nodes

    def visit_node(self, node: Node) -> None:
        x = node.optional(0)
        if node.op in ("Cast", "CastLike"):
            self._visit_cast(node, node.input(0))
        elif node.op == "Softmax" and not self._skip_rounding:
            self._decompose_softmax(node)
        elif node.op in UNCONVERTED_OPS:
            if x in self._upcast_outputs and node.op in ("Shape", "Size"):
                self._upcast_node(node)
        elif node.op in MOVEMENT_OPS and not self._skip_rounding and self._has_native_kernel(node):
            return
        elif not (node.op == "Gather" and x and x.constant is not None and x.rank == 2):
            self._upcast_node(node)

    def _has_native_kernel(self, node: Node) -> bool:
        return self._context.accepts(node) and isinstance(self._context.winner(node).implementation, Recipe)

    def _visit_cast(self, node: Node, x: Value) -> None:
        """A cast to 16 bits still rounds for a consumer that casts it back, because such a round trip is deliberate."""
        if x in self._upcast_outputs and node.output.dtype == "float32":
            self._upcast_node(node)
        elif self._skip_rounding and x.dtype == "float32" and x.constant is None and _is_16_bit_float(node.output):
            self._f32_values[node.output] = x

    def _decompose_softmax(self, node: Node) -> None:
        """ONNX defines it by five operators, whose roundings its conformance cases expect."""
        op, x, axes = self._op, node.input(0), [node.attrs["axis"]]
        exponentials = op.Exp(shifted := op.Sub(x, row_max := op.ReduceMax(x, axes)))
        result = op.Div(exponentials, total := op.ReduceSum(exponentials, axes))
        self._context.replace(node, result)
        for producer in filter(None, (value.producer for value in (row_max, shifted, exponentials, total, result))):
            self._upcast_node(producer)

    def _upcast_value(self, value: Value | None) -> Value | None:
        if value is None or not _is_16_bit_float(value):
            return value
        if value not in self._f32_values:
            matches = [
                constant for constant in GELU_CONSTANTS if value.scalar == np.asarray(constant, value.dtype).item()
            ]
            exact = Value.of(np.full(value.known_constant().shape, matches[0], np.float32)) if matches else None
            self._f32_values[value] = exact or self._op.Cast(value, to=FLOAT)
        return self._f32_values[value]

    def _upcast_node(self, node: Node) -> None:
        attrs = {}
        if node.op == "ConstantOfShape":
            attrs["value"] = node.attrs["value"].astype(np.float32)
        if _is_16_bit_float(node.output):
            attrs |= {name: FLOAT for name in ("dtype", "output_dtype") if node.attrs.get(name)}
        needs_rounding = node.op in DISCONTINUOUS_OPS
        inputs = [
            self._op.Cast(x, to=FLOAT) if needs_rounding and _is_16_bit_float(x) else self._upcast_value(x)
            for x in node.inputs
        ]
        f32_outputs = self._op.like(node, inputs, **attrs).outputs
        pairs = list(zip(node.outputs, f32_outputs, strict=True))
        if any(new.dtype != ("float32" if _is_16_bit_float(old) else old.dtype) for old, new in pairs):
            return
        results = []
        for old, new in pairs:
            new.shape = new.shape if old.shape is None else old.shape
            results.append(new)
            if old.dtype is not None and _is_16_bit_float(old):
                results[-1] = self._op.Cast(new, to=onnx.helper.np_dtype_to_tensor_dtype(old.dtype))
                if self._skip_rounding:
                    self._f32_values[results[-1]] = new
                    self._upcast_outputs.add(results[-1])
        self._context.replace(node, results)
