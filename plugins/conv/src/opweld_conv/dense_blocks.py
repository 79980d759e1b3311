"""a = Concat(x, Conv(x));  b = Concat(a, Conv(a))  ->  a = AppendChannels(x, Conv(x));  b = AppendChannels(a, Conv(a))

Each Concat of a dense block copies all earlier feature maps again. Instead, the first allocates room for the whole
block, the later ones copy only their new channels, and the convolutions read a slice of the channels.
"""

from opweld import Context, Decline, Node, Operator, Priority, Recipe, Value, kernel, require
from opweld_conv.merge_rules import is_channel_concat
from opweld_conv.operator import CONVOLUTIONS, is_pointwise
from opweld_native import merges

APPEND_CHANNELS = Operator(
    "AppendChannels", lambda op, node: op.Concat(*node.inputs, axis=1), inputs=["*values"], attributes=["capacity"]
)


@kernel("AppendChannels", dtypes=["float32"])
def append_channels(node: Node) -> Recipe:
    previous, capacity = node.input(0).made_by("AppendChannels"), node.attrs["capacity"]
    extends_input = previous is not None and previous.attrs["capacity"] == capacity
    return merges.append_channels(node.operands, capacity, extends_input=extends_input)


def _is_candidate(node: Node | None) -> bool:
    """A Concat of resized maps is left to `conv_merge_maps`, which fuses the Resize."""
    return (
        node is not None
        and is_channel_concat(node)
        and node.output.dtype == "float32"
        and not any(value.made_by("Resize") for value in node.operands)
    )


def _has_only_window_consumers(concat: Node, successor: Node | None) -> bool:
    """A pointwise convolution gains more from a chain, which passes it the Concat's rows in cache."""
    consumers = [node for node in concat.output.users if node is not successor]
    return bool(consumers) and all(
        node.op in (*CONVOLUTIONS, "WinogradConv") and (node.op == "WinogradConv" or not is_pointwise(node))
        for node in consumers
    )


def _find_predecessor(concat: Node) -> tuple[Node, list[Value]] | None:
    """The Concat that `concat` extends, either as its first input or by repeating its inputs, and the new inputs."""
    first, *rest = concat.operands
    if (inner := first.producer) and _is_candidate(inner):
        return inner, rest
    siblings = (node for node in first.users if _is_candidate(node) and node.operands == concat.operands[:-1])
    return next(((node, rest[-1:]) for node in siblings), None)


def _fuse_block(context: Context, last: Node) -> None:
    concats, new_inputs = [last], {last: last.operands}
    while (found := _find_predecessor(concats[-1])) and _has_only_window_consumers(found[0], concats[-1]):
        new_inputs[concats[-1]] = found[1]
        concats.append(found[0])
        new_inputs[found[0]] = found[0].operands
    if len(concats) == 1:
        return
    channel_counts = [value.known_shape()[1] for node in concats for value in node.operands]
    require(
        all(isinstance(count, int) and count > 0 for count in channel_counts),
        f"expected constant, positive channel counts; got {channel_counts}",
    )
    for node in concats:
        context.require_ours(node, up_to=Priority.SPECIALIZED)
    capacity = last.output.known_shape()[1]
    prefix: list[Value] = []
    for node in reversed(concats):
        result = context.op.AppendChannels(*prefix, *new_inputs[node], capacity=capacity)
        context.replace(node, result)
        prefix = [result]


def fuse_dense_blocks(context: Context) -> None:
    for node in reversed(context.graph.nodes()):
        if node.attached and _is_candidate(node):
            try:
                _fuse_block(context, node)
            except Decline as decline:
                context.decline(node, str(decline))
