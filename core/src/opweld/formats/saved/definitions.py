"""A fused node's definition as an ONNX function."""

import onnx

from opweld.formats.saved import DOMAIN
from opweld.ir.builder import Builder
from opweld.ir.graph import Array, Graph, Node, Value
from opweld.ir.protos import Writer


class _FunctionWriter(Writer):
    def write_constant(self, array: Array, name: str, graph: onnx.GraphProto) -> str:
        graph.node.append(onnx.helper.make_node("Constant", [], [name], value=onnx.numpy_helper.from_array(array)))
        return name


def build_function(op: Builder, node: Node) -> onnx.FunctionProto:
    """For this node's attributes and ranks, in standard operators only. Declines if there is no definition."""
    inputs = [_create_placeholder(value or Value(), f"input{index}") for index, value in enumerate(node.inputs)]
    arguments = [value and placeholder for value, placeholder in zip(node.inputs, inputs, strict=True)]
    call = op.node(node.op, arguments, node.attrs, len(node.outputs))
    graph = Graph(inputs, call.outputs, [f"output{index}" for index in range(len(call.outputs))])
    while fused := [part for part in graph.nodes() if op.is_fused(part.op)]:
        for part in fused:
            graph.replace(dict(zip(part.outputs, op.expand(part), strict=False)))
    decompose_swish(op, graph)
    body = _FunctionWriter().write_graph(graph)
    for proto in body.node:
        proto.ClearField("name")
    names = [value.name for value in inputs]
    return onnx.FunctionProto(domain=DOMAIN, name=node.op, input=names, output=graph.output_names, node=body.node)


def decompose_swish(op: Builder, graph: Graph) -> None:
    """Passes make Swish nodes, which need opset 24 and which ONNX Runtime runs in some opsets only."""
    for node in graph.nodes():
        for body in node.list_bodies():
            decompose_swish(op, body)
        if node.op == "Swish" and node.input(0).dtype is not None:
            x, alpha = node.input(0), node.attrs["alpha"]
            result = op.node(
                "Mul", [x, op.Sigmoid(x if alpha == 1 else op.Mul(x, float(alpha)))], name=node.name
            ).output
            result.name = node.output.name
            graph.replace({node.output: result})


def _create_placeholder(value: Value, name: str) -> Value:
    placeholder = Value(name, value.dtype, value.shape)
    placeholder.constant, placeholder.items, placeholder.declared = value.constant, value.items, value.declared
    return placeholder
