"""layer(layer(... layer(x)))  ->  ConvChain(x), where a layer is a convolution, SqueezeExcite or MergeMaps

A post-op may read any earlier result of the chain, as a residual does. For each request the kernel chooses which
layers stream rows through the cache, and whether to parallelize within each layer or over the batch.
"""

from collections.abc import Iterator
from typing import NamedTuple

from opweld import Builder, Context, Decline, Node, Operator, Recipe, Value, kernel
from opweld_conv.kernels import CHAINABLE_KERNELS
from opweld_native import layers

MAX_CHAIN_LENGTH = 256
_CHAINABLE_NAMES = {candidate.name for candidate in CHAINABLE_KERNELS}


class ChainLayer(NamedTuple):
    node: Node
    recipe: Recipe

    @property
    def inputs(self) -> list[Value]:
        """The main input, followed by a merge's other sources and the post-op operands."""
        return [value for value in self.recipe.inputs or () if value is not None]


def _list_external_inputs(chain_layers: list[ChainLayer]) -> list[Value]:
    outputs = {layer.node.output for layer in chain_layers}
    return list(dict.fromkeys(value for layer in chain_layers for value in layer.inputs if value not in outputs))


def _build_definition(op: Builder, node: Node) -> Value:
    values = list(node.inputs)
    for layer, input_indices in zip(node.attrs["layers"], node.attrs["reads"], strict=True):
        inputs = [values[input_indices[value]] if value in input_indices else value for value in layer.inputs]
        values.append(op.like(layer, inputs).output)
    return op.Identity(values[-1])


CONV_CHAIN = Operator(
    "ConvChain", _build_definition, inputs=["*values"], attributes=["layers", "reads", "recipes", "operands"]
)


@kernel("ConvChain")
def layer_chain(node: Node) -> Recipe:
    return layers.chain(node.attrs["recipes"], node.attrs["operands"])


def _make_chain_layer(context: Context, node: Node) -> ChainLayer | None:
    """Returns None unless the kernel that would be selected for `node` is chainable."""
    if node.op == "FusedEpilogue":
        selection = context.winner(node)
        is_chainable = selection.kernel == "layer_with_epilogue" and node.attrs["layer_kernel"] in _CHAINABLE_NAMES
        return ChainLayer(node, selection.implementation) if is_chainable else None
    if not any(node.op in candidate.ops for candidate in CHAINABLE_KERNELS):
        return None
    try:
        selection = context.require_ours(node)
    except Decline as decline:
        context.decline(node, str(decline))
        return None
    return ChainLayer(node, selection.implementation) if selection.kernel in _CHAINABLE_NAMES else None


def _find_maximal_chain(first: Node, chain_layers: dict[Node, ChainLayer]) -> list[ChainLayer]:
    """The longest chain that starts at `first` and whose intermediate outputs have no external consumer."""
    path, length, pending_consumers = [chain_layers[first]], 1, set[Node]()
    while len(path) < MAX_CHAIN_LENGTH and not (result := path[-1].node.output).is_output:
        candidates = [chain_layers[user] for user in result.users if user in chain_layers]
        consumers = [layer for layer in candidates if layer.inputs[0] is result]
        if len(consumers) != 1:
            break
        path += consumers
        pending_consumers = (pending_consumers | result.users.keys()) - {consumers[0].node}
        length = length if pending_consumers else len(path)
    return path[:length]


def _find_chains(context: Context) -> Iterator[list[ChainLayer]]:
    nodes = context.graph.nodes()
    chain_layers = {node: layer for node in nodes if (layer := _make_chain_layer(context, node))}
    for node in nodes:
        if node in chain_layers:
            chain = _find_maximal_chain(node, chain_layers)
            for layer in chain:
                del chain_layers[layer.node]
            if len(chain) > 1:
                yield chain


def fuse_chains(context: Context) -> None:
    for stale_chain in _find_chains(context):
        # Rebuild the recipes, because fusing earlier chains has replaced some inputs.
        chain = [layer for stale in stale_chain if (layer := _make_chain_layer(context, stale.node))]
        inputs = _list_external_inputs(chain)
        indices = {value: index for index, value in enumerate([*inputs, *(layer.node.output for layer in chain)])}
        attrs = {
            "layers": [layer.node for layer in chain],
            "reads": [{value: indices[value] for value in layer.inputs} for layer in chain],
            "recipes": [layer.recipe for layer in chain],
            "operands": [[indices[value] for value in layer.inputs[1:]] for layer in chain],
        }
        context.replace(chain[-1].node, context.op.node("ConvChain", inputs, attrs, name=chain[0].node.name).output)
