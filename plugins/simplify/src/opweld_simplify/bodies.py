"""If(constant)  ->  the nodes of that branch

Also propagates shapes and constants into the bodies of If and Loop, which fusions in them require.
"""

import contextlib

from opweld import Builder, Decline, Graph, Node, Value, dims

Shapes = list[dims.Shape | None]

MAX_LOOP_INFERENCE_DEPTH = 3  # the cost of the fixed-point iteration is exponential in the nesting depth


def inline_branch(op: Builder, node: Node) -> tuple[list[Node], list[Value]]:
    """The nodes and results of the branch that an If's constant condition chooses."""
    body: Graph = node.attrs["then_branch" if node.input(0).scalar else "else_branch"]
    outer = {value: Value.of(value.known_constant(), value.name) for value in body.constants()}
    outer.update(zip(body.inputs, node.operands[1:], strict=True))
    copies = []
    for inner in body.nodes():
        copies.append(op.like(inner, [value and outer[value] for value in inner.inputs]))
        for old, new in zip(inner.outputs, copies[-1].outputs, strict=True):
            new.dtype, new.declared = new.dtype or old.dtype, new.declared or old.declared
            outer[old] = new
    return copies, [outer[value] for value in body.outputs]


def propagate_shapes(op: Builder, node: Node, depth: int = 0) -> None:
    """Propagate the shapes and constants of the node's inputs into its bodies, and infer its outputs."""
    for body in node.list_bodies():
        first = len(body.inputs) - body.captured
        for inner, value in zip(body.inputs[first:], node.operands[len(node.operands) - body.captured :], strict=True):
            inner.shape, inner.items = value.shape, value.items
            if value.constant is not None and inner.users:
                body.replace({inner: Value.of(value.constant, value.name)})
    if node.op == "Loop" and depth < MAX_LOOP_INFERENCE_DEPTH:
        _infer_loop_shapes(op, node, depth)
    elif node.op == "If":
        for body in node.list_bodies():
            _infer_body(op, body, depth)
        op.infer(node)


def _infer_loop_shapes(op: Builder, node: Node, depth: int) -> None:
    """Start from the initial shapes of the loop-carried values, and generalize them to a fixed point."""
    body: Graph = node.attrs["body"]
    carried = body.inputs[2 : len(body.inputs) - body.captured]
    for counter in body.inputs[:2]:
        counter.shape = ()
    shapes: Shapes = [node.input(2 + index).shape for index in range(len(carried))]
    varying_dims: set[dims.Dim] = set()
    while True:
        for value, shape in zip(carried, shapes, strict=True):
            value.shape = shape
        _infer_body(op, body, depth + 1)
        widened = [
            _join_shapes(shape, value.shape, varying_dims)
            for shape, value in zip(shapes, body.outputs[1:], strict=False)
        ]
        if widened == shapes[: len(widened)]:
            break
        shapes[: len(widened)] = widened
    for output, shape in zip(node.outputs, shapes, strict=False):
        output.shape = shape and tuple(dims.make_unknown() if dim in varying_dims else dim for dim in shape)
    for output, value in zip(node.outputs[len(carried) :], body.outputs[1 + len(carried) :], strict=False):
        if value.shape is not None:  # after no iteration, the sizes that are not fixed are 0
            output.shape = (
                dims.make_unknown(),
                *(dim if isinstance(dim, int) else dims.make_unknown() for dim in value.shape),
            )


def _join_shapes(
    assumed: dims.Shape | None, inferred: dims.Shape | None, varying_dims: set[dims.Dim]
) -> dims.Shape | None:
    if assumed is None or inferred is None or len(assumed) != len(inferred):
        return None
    result = tuple(
        old if old == new or old in varying_dims else dims.make_unknown()
        for old, new in zip(assumed, inferred, strict=True)
    )
    varying_dims.update(set(result) - set(assumed))
    return result


def _infer_body(op: Builder, body: Graph, depth: int) -> None:
    for node in body.nodes():
        for value in node.outputs:
            value.shape = value.items = None
        if node.list_bodies():
            propagate_shapes(op, node, depth)
        else:
            with contextlib.suppress(Decline):
                op.infer(node)
