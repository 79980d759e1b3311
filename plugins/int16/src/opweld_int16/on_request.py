"""With precision="int16":  layer(x, weights)  ->  layer(x, weights) with precision="int16"

A layer is an FC in any of its fused forms, or a convolution that runs as a GEMM. It stays in float32 if that is faster.
"""

from collections.abc import Sequence

from opweld import Context, Decline, Node, Priority, Value, require
from opweld_int16 import kernels
from opweld_native import costs, get_hardware_config, packed

MIN_SAVING = 0.1  # of the float32 time, a margin for the estimate


def convert_layers(context: Context) -> None:
    if context.options.precision != "int16":
        return
    converters = dict.fromkeys(kernels.FC_OPERATORS, _convert_fc) | dict.fromkeys(("Conv", "FusedConv"), _convert_conv)
    for node in context.graph.nodes():
        if node.op in converters and "precision" not in node.attrs:
            try:
                context.replace(node, converters[node.op](context, node))
            except Decline as decline:
                context.decline(node, str(decline))


def _convert_fc(context: Context, node: Node) -> Sequence[Value]:
    context.require_ours(node, up_to=Priority.PACKED_SPECIALIZED)
    shapes = [weights.known_constant("the weight tensor").shape for weights, _ in packed.layers(node)]
    k, column_count = shapes[0][0], sum(columns for _, columns in shapes)
    if kernels.has_int16_arithmetic():
        _require_saving(k, column_count)
    else:
        require(
            k * column_count > costs.MAX_CACHED_WEIGHT_COUNT,
            f"expected more than {costs.MAX_CACHED_WEIGHT_COUNT} weights for int16 storage; got {k * column_count}",
        )
    return context.op.like(node, precision="int16").outputs


def _convert_conv(context: Context, node: Node) -> Sequence[Value]:
    kernels.require_int16_arithmetic()
    require(node.attrs["group"] == 1, f"expected group=1; got {node.attrs['group']}")
    selection = context.winner(node)
    require(
        (selection.plugin, selection.kernel) == ("conv", "direct_convolution"),
        f"expected the kernel 'direct_convolution' of the plugin 'conv'; got {selection.kernel!r}",
    )
    filter_count, channel_count = node.input("W").known_constant().shape[:2]
    _require_saving(channel_count, filter_count)  # each position of the window is quantized separately
    return context.op.node("FusedConv", node.inputs, node.attrs | {"precision": "int16"}, name=node.name).outputs


def _get_multiply_cost() -> float:
    """The time of a multiply-add in the int16 GEMM, over that in the float32 GEMM."""
    config = get_hardware_config()
    if {8: "avx2_vnni", 16: "avx512_vnni"}.get(config.lanes) in config.extensions:
        return 0.5
    if config.lanes == 8:
        return 0.6 if config.vendor == "amd" else 0.7  # with four vector units, and with three
    return 0.85


def _require_saving(k: int, column_count: int) -> None:
    relative_saving = costs.estimate_int16_saving(k, column_count, _get_multiply_cost()) / max(k * column_count, 1)
    # Weights that exceed the cache also load in half the time, so they need no margin.
    require(
        relative_saving > MIN_SAVING or (relative_saving > 0 and k * column_count > costs.MAX_CACHED_WEIGHT_COUNT),
        f"the weights are too small to gain from int16 on this CPU; got k={k}, columns={column_count}",
    )
