"""f(layer(x), ...), where f is a chain and the layer is an FC or a convolution  ->  FusedEpilogue(x, ...)

The layer's kernel applies the chain to each tile of its result while that is in the cache. The chain extends the
recipe of the selected kernel, not the node's `post_ops`, so no other kernel or pass receives an unknown post-op.
"""

import dataclasses

import opweld_native as native
from opweld import ELEMENTWISE, Builder, Context, Decline, Node, Operator, Recipe, Value, dims, kernel, require
from opweld_elementwise.chains import find_chains
from opweld_elementwise.operator import describe_steps, expand_steps

LAYER_OPS = ("Conv", "FusedConv", "WinogradConv", "FC", "GatedFC")
# By plugin, the kernels whose recipes accept any element-wise program as post-ops.
LAYER_KERNELS = {
    "conv": ("direct_convolution", "depthwise_convolution"),
    "winograd": ("winograd_convolution",),
    "packed-gemm": ("packed_fc", "paired_fc"),
    "int8": ("rotated_fc",),
    "int16": ("int16_fc", "int16_storage_fc"),
}

# The first of `steps` is the layer. `layer_inputs` holds the indices of the inputs that its recipe reads.
FUSED_EPILOGUE = Operator(
    "FusedEpilogue",
    lambda op, node: expand_steps(op, node)[-1].output,
    inputs=["*values"],
    attributes=["steps", "layer_kernel", "layer_recipe", "layer_inputs"],
)


@kernel("FusedEpilogue")
def layer_with_epilogue(node: Node) -> Recipe:
    layer_output = Value("layer_output", node.output.dtype, node.output.shape)
    program = native.ElementwiseProgram()
    for member in expand_steps(Builder({}), node, [layer_output]):
        program.add(member)
    inputs = [node.input(index) for index in node.attrs["layer_inputs"]]
    return program.append_to(dataclasses.replace(node.attrs["layer_recipe"], inputs=inputs), layer_output)


def fuse_epilogues(context: Context) -> None:
    if not any(node.op in LAYER_OPS for node in context.graph.nodes()):
        return
    for members in find_chains(context, ELEMENTWISE):
        producers = dict.fromkeys(value.producer for node in members for value in node.operands)
        for layer in (producer for producer in producers if producer and producer.op in LAYER_OPS):
            try:
                context.replace(members[-1], _build_fused_epilogue(context, layer, members))
                break
            except Decline as decline:
                context.decline(layer, str(decline))


def _build_fused_epilogue(context: Context, layer: Node, members: list[Node]) -> Value:
    result = layer.output
    require(not result.is_output, "the layer's result is a graph output")
    require(all(user in members for user in result.users), "the layer's result has a consumer outside the chain")
    require("reshape" not in layer.attrs, f"the layer must not reshape its result; got {layer.attrs.get('reshape')}")
    selection = context.winner(layer)
    require(
        selection.kernel in LAYER_KERNELS.get(selection.plugin, ()),
        f"the kernel {selection.kernel!r} of the plugin {selection.plugin!r} takes no epilogue",
    )
    for operand in describe_steps(members)[0]:
        require(
            operand is result or dims.fits(operand.shape, result.shape),
            f"an operand of shape {operand.shape} may enlarge the layer's result {result.shape}",
        )
    inputs, steps = describe_steps([layer, *members])
    recipe = selection.implementation
    attrs = {
        "steps": steps,
        "layer_kernel": selection.kernel,
        "layer_recipe": dataclasses.replace(recipe, inputs=None),
        "layer_inputs": [inputs.index(value) for value in recipe.inputs],
    }
    return context.op.node("FusedEpilogue", inputs, attrs, name=layer.name).output
