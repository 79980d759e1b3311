"""norm(a + b)  ->  AddNorm(a, scale, bias, b), whose second output is a + b if that has other consumers"""

from opweld import Builder, Context, Decline, Node, Operator, Recipe, Rows, Value, dims, kernel
from opweld_native import norms as recipes
from opweld_normalization import norms


def _decompose_add_norm(op: Builder, node: Node) -> list[Value]:
    summed = op.Add(node.input(0), node.input(3))
    return [norms.build_norm(op, node, summed, node.input(1), node.optional(2)), summed][: len(node.outputs)]


def _infer_add_norm(node: Node) -> None:
    for output in node.outputs:
        output.dtype = node.input(0).dtype
        output.shape = dims.broadcast_shapes(node.input(0).known_shape(), node.input(3).known_shape())


ADD_NORM = Operator(
    "AddNorm",
    _decompose_add_norm,
    _infer_add_norm,
    lambda node: Rows((node.output.rank or 0) + node.attrs["axis"]),
    inputs=["a", "scale", "bias?", "b"],
    attributes=norms.ATTRIBUTES,
)


@kernel("AddNorm", dtypes=["float32"])
def add_norm(node: Node) -> Recipe:
    return recipes.add_norm(node.input("a"), node.input("b"), node.input("scale"), node.optional("bias"), **node.attrs)


def fuse_residuals(context: Context) -> None:
    for norm in context.graph.nodes():
        if norm.op in norms.NORMS and (add := norm.input(0).made_by("Add")):
            try:
                _fuse_residual(context, add, norm)
            except Decline as decline:
                context.decline(norm, str(decline))


def _fuse_residual(context: Context, add: Node, norm: Node) -> None:
    summed, inputs = add.output, [add.input(0), norm.input(1), norm.optional(2), add.input(1)]
    is_shared = summed.is_output or len(summed.users) > 1
    if is_shared:  # the sum's other consumers will depend on AddNorm, so a computed parameter could form a cycle
        for parameter in norm.operands[1:]:
            if parameter.producer is not None:
                raise Decline(
                    f"the sum has other consumers, so scale and bias must not be computed; got {parameter.producer.op}"
                )
    fused = context.op.node("AddNorm", inputs, norms.get_attributes(norm), 1 + is_shared)
    context.replace_values(dict(zip([norm.output, summed], fused.outputs, strict=False)), norm)
