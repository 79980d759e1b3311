"""The kernels. `block_fc` packs the constant inputs of its BlockWeights producer, so that node never runs."""

import opweld_native as native
from opweld import Decline, Node, Priority, Recipe, Value, kernel, post_ops, require
from opweld_block_quant.operators import ATTRIBUTES, PARAMETERS
from opweld_native import block_quant, packed
from opweld_native.block_quant import Blocks

FC_OPERATORS = ("FC", "JoinedFC", "GatedFC")


def _get_blocks(node: Node) -> Blocks:
    quantized, scales = (node.input(name).known_constant(f"the input {name!r}") for name in PARAMETERS[:2])
    zeros = zero_points.known_constant("the input 'zeros'") if (zero_points := node.optional("zeros")) else None
    attrs = {name: node.attrs[name] for name in ATTRIBUTES}
    return Blocks(quantized, scales, zeros, **attrs, int8_rows=bool(node.attrs.get("int8_rows")))


def _slice_columns(blocks: Blocks, slice_node: Node) -> Blocks:
    bounds = [value.scalar if value else None for value in slice_node.inputs[1:]]
    require(
        len(bounds) == 3 and None not in bounds and bounds[2] in (1, -1),
        f"the weights' Slice has the operands {bounds}; expected a constant start and end on axis 1, without steps",
    )
    columns, zeros = slice(int(bounds[0] or 0), int(bounds[1] or 0)), blocks.zeros
    return blocks._replace(
        numbers=blocks.numbers[columns], scales=blocks.scales[columns], zeros=None if zeros is None else zeros[columns]
    )


def _get_layer(weights: Value, bias: Value | None) -> block_quant.Layer:
    if slice_node := weights.made_by("Slice"):
        return _slice_columns(_get_layer(slice_node.input(0), None)[0], slice_node), bias
    source = weights.made_by("BlockWeights")
    if source is None:
        raise Decline("")
    return _get_blocks(source), bias


@kernel(*FC_OPERATORS, dtypes=["float32"], attributes=["*"], priority=Priority.QUANTIZED_WEIGHTS)
def block_fc(node: Node) -> Recipe:
    recipe = block_quant.fc(
        node.input("x"),
        [_get_layer(*layer) for layer in packed.layers(node)],
        row_axes=node.attrs["in_num_col_dims"],
        gate=node.attrs.get("gate"),
        post_ops=node.attrs.get("post_ops", ()),
        operands=post_ops.operands(node),
    )
    return native.then_reshape(recipe, node.attrs.get("reshape"))


@kernel("MatMul", priority=Priority.QUANTIZED_WEIGHTS)
def block_matmul(node: Node) -> Recipe:
    """Keeps the weights packed where no enabled plugin defines FC."""
    x, source = node.input(0), node.input(1).made_by("BlockWeights")
    if source is None:
        raise Decline("")
    return block_quant.fc(x, [(_get_blocks(source), None)], row_axes=len(x.known_shape()) - 1)


def _find_tied_layer(gather: Node) -> block_quant.Layer | None:
    """The weights and bias of an FC that is tied to the same table, such as a language model's LM head."""

    def get_storage_key(node: Node) -> list[object]:
        return [*map(node.optional, PARAMETERS), *map(node.attrs.get, ATTRIBUTES)]

    for weights in gather.input("numbers").users:
        for fc in (
            weights.output.users
            if weights.op == "BlockWeights" and get_storage_key(weights) == get_storage_key(gather)
            else ()
        ):
            if fc.op == "FC" and fc.input("weights") is weights.output:
                bias = fc.optional("bias")
                return _get_blocks(weights), bias if bias and bias.constant is not None else None
    return None


@kernel("BlockGather", dtypes=["int64", "int32"])
def block_gather(node: Node) -> Recipe:
    return block_quant.table([_find_tied_layer(node) or (_get_blocks(node), None)], node.input("ids"))


@kernel("BlockWeights")
def block_weights(node: Node) -> Recipe:
    """Dequantizes in each request, for a consumer that no other kernel of this plugin supports."""
    return block_quant.table([(_get_blocks(node), None)])
