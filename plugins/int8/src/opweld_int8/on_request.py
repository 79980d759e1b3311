"""With precision="int8":  FC(x, weights)  ->  the same with precision="int8";  Conv(x, weights)  ->  RotatedConv

The same holds for JoinedFC and GatedFC. The kernels rotate and quantize the weights at load, and each row or pixel of x
separately, so its result does not depend on the rest of the batch. A sensitive FC gets precision="int16" instead.
"""

import opweld_native as native
from opweld import Builder, Context, Decline, Node, Operator, Priority, Recipe, Value, kernel, post_ops, require
from opweld_int8 import sensitivity
from opweld_int8.layers import get_window
from opweld_native import packed, quantized
from opweld_native.windows import WINDOW_ATTRIBUTES

FC_OPS = ("FC", "JoinedFC", "GatedFC")
# Smaller layers would lose accuracy and gain no time: input channels are padded to blocks of 128, and a rotation
# costs as much as 64 output channels.
MIN_INPUT_CHANNELS = 96
MIN_OUTPUT_CHANNELS = 64


def _decompose_convolution(op: Builder, node: Node) -> Value:
    return post_ops.spell_out(op, op.Conv(*map(node.optional, range(3)), **get_window(node)), node)


ROTATED_CONV = Operator(
    "RotatedConv",
    _decompose_convolution,
    inputs=["x", "weights", "bias?"],
    attributes=["balance", *(f"{name}?" for name in (*WINDOW_ATTRIBUTES, "post_ops"))],
)


@kernel(*FC_OPS, dtypes=["float32"], attributes=["*", "precision", "balance"], priority=Priority.LOW_PRECISION_PACKED)
def rotated_fc(node: Node) -> Recipe:
    require(node.attrs.get("precision") == "int8", "")
    return quantized.make_rotated_fc_recipe(node, node.attrs.get("balance"))


@kernel("RotatedConv", dtypes=["float32"])
def rotated_convolution(node: Node) -> Recipe:
    (layer,) = packed.layers(node)
    return quantized.make_rotated_convolution_recipe(
        node.input("x"), layer, node.attrs, post_ops.operands(node), node.attrs["balance"]
    )


def _require_min_channels(input_channels: int, output_channels: int) -> None:
    require(
        input_channels >= MIN_INPUT_CHANNELS and output_channels >= MIN_OUTPUT_CHANNELS,
        f"expected at least {MIN_INPUT_CHANNELS} input and {MIN_OUTPUT_CHANNELS} output channels; "
        f"got {input_channels} and {output_channels}",
    )


def _require_insensitive(imbalance: float, amplification: float = 1.0) -> None:
    require(
        amplification <= sensitivity.MAX_AMPLIFICATION,
        f"the layer is sensitive: expected its normalization to amplify a channel by at most "
        f"{sensitivity.MAX_AMPLIFICATION}; got {amplification:.1f}",
    )
    require(
        imbalance <= sensitivity.MAX_IMBALANCE,
        f"the layer is sensitive: expected an imbalance of at most {sensitivity.MAX_IMBALANCE} between the weights of "
        f"its input channels; got {imbalance:.1f}",
    )


def _convert_fc(context: Context, node: Node) -> None:
    native.require_float32(*node.operands)
    matrices = [weights.known_constant("the weights' tensor") for weights, _ in packed.layers(node)]
    _require_min_channels(len(matrices[0]), sum(matrix.shape[1] for matrix in matrices))
    norms = sensitivity.compute_channel_norms(matrices, axis=0)
    magnitudes = sensitivity.estimate_input_magnitudes(node.input("x"), len(norms))
    balance = sensitivity.compute_balance(norms, magnitudes)
    try:
        _require_insensitive(
            sensitivity.compute_imbalance(norms, balance), sensitivity.compute_amplification(magnitudes)
        )
    except Decline as decline:
        fallback = context.op.like(node, precision="int16")
        for candidate in node, fallback:  # the report lists the one that stays in the graph
            context.decline(candidate, str(decline))
        context.replace(node, fallback.outputs)
    else:
        context.replace(node, context.op.like(node, precision="int8", balance=balance).outputs)


def _convert_convolution(context: Context, node: Node) -> None:
    require(not node.attrs.get("transposed"), "expected a Conv; got a transposed convolution")
    native.require_float32(*node.operands)
    weights = node.input("W").known_constant("the weights' tensor")
    _require_min_channels(weights.shape[1], len(weights))
    norms = sensitivity.compute_channel_norms([weights], axis=1)
    balance = sensitivity.compute_balance(norms, None)
    _require_insensitive(sensitivity.compute_imbalance(norms, balance))
    inputs = [*map(node.optional, ("X", "W", "B")), *post_ops.operands(node)]
    attrs = get_window(node) | {"post_ops": node.attrs.get("post_ops"), "balance": balance}
    context.replace(node, context.op.RotatedConv(*inputs, **attrs))


def quantize_layers(context: Context) -> None:
    if context.options.precision != "int8":
        return
    for node in context.graph.nodes():
        try:
            if node.op in FC_OPS and "precision" not in node.attrs:
                _convert_fc(context, node)
            elif node.op in ("Conv", "FusedConv"):
                _convert_convolution(context, node)
        except Decline as decline:
            context.decline(node, str(decline))
