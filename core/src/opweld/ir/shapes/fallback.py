"""Inference by ONNX itself, for operators whose shapes need no symbolic arithmetic."""

import onnx
import onnx.shape_inference

from opweld.ir import dims, protos, types
from opweld.ir.graph import Node, Value
from opweld.ir.operators import schema_of

MAX_CONSTANT_ELEMENTS = 64


def infer_with_onnx(node: Node, with_shapes: bool = True) -> None:
    if node.list_bodies():
        _infer_control_flow(node)
        return
    schema = schema_of(node.op)
    names = {value: f"in{index}" for index, value in enumerate(node.operands)}
    if schema is None or any(value.dtype is None and value.declared is None for value in names):
        return
    known = {repr(dim): dim for value in names for dim in value.shape or ()}
    outputs = [f"out{index}" for index in range(len(node.outputs))]
    try:
        results = onnx.shape_inference.infer_node_outputs(
            schema,
            protos.node_proto(node, [names[value] if value else "" for value in node.inputs], outputs),
            {name: types.type_proto(value if with_shapes else _drop_shape(value)) for value, name in names.items()},
            {
                name: onnx.numpy_helper.from_array(value.constant)
                for value, name in names.items()
                if with_shapes and value.constant is not None and value.constant.size <= MAX_CONSTANT_ELEMENTS
            },
        )
    except onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, IndexError, RuntimeError:
        # Kernels take more shapes than ONNX's inference does, and report the cause if they do not.
        if with_shapes:
            infer_with_onnx(node, with_shapes=False)
        return
    for name, output in zip(outputs, node.outputs, strict=True):
        if name in results:
            types.read_type(results[name], output, lambda text: known.get(text) or dims.make_unknown())
            # ONNX takes some inputs of unknown rank to be omitted, and stops halfway at others.
            if not with_shapes or any(value.declared is None and value.shape is None for value in names):
                output.shape = None


def _drop_shape(value: Value) -> Value:
    return value if value.dtype is None else Value(value.name, value.dtype)


def _infer_control_flow(node: Node) -> None:
    if node.op == "If":
        branches = (node.attrs["then_branch"].outputs, node.attrs["else_branch"].outputs)
        for output, first, second in zip(node.outputs, *branches, strict=False):
            _copy_type(first if first.dtype else second, output)
            if first.shape is not None and second.shape is not None and first.rank == second.rank:
                pairs = zip(first.shape, second.shape, strict=True)
                output.shape = tuple(a if a == b else dims.make_unknown() for a, b in pairs)
    elif node.op in ("Loop", "Scan"):
        results = node.attrs["body"].outputs[node.op == "Loop" :]
        for output, result in zip(node.outputs, results, strict=False):
            _copy_type(result, output)


def _copy_type(source: Value, target: Value) -> None:
    target.dtype, target.declared = source.dtype, source.declared
