"""FC(x, w1, b1), FC(x, w2, b2), ...  ->  JoinedFC(x, w1, b1, w2, b2, ...)

Queries, keys and values then come from one GEMM, which reads x once and needs one parallel region.
"""

from collections import defaultdict
from collections.abc import Hashable

from opweld import Builder, Context, Decline, Node, Operator, Value, post_ops, require
from opweld_native.packed import layers
from opweld_packed_gemm.kernels import can_merge, get_shared_attrs, require_same_plugin

MAX_JOINED_COUNT = 4  # all outputs are live at the same time


def _build_definition(op: Builder, node: Node) -> list[Value]:
    return [op.FC(node.input("x"), *layer, **node.attrs) for layer in layers(node)]


JOINED_FC = Operator(
    "JoinedFC", _build_definition, inputs=["x", "*layers"], attributes=["in_num_col_dims", "post_ops?", "precision?"]
)


def join_matmuls(context: Context) -> None:
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for node in context.graph.nodes():
        if can_merge(node) and not post_ops.operands(node):
            groups[node.input("x"), *get_shared_attrs(node).values()].append(node)
    for consumers in groups.values():
        by_plugin: dict[str, list[Node]] = defaultdict(list)
        for node in filter(context.accepts, consumers if len(consumers) > 1 else ()):
            by_plugin[context.winner(node).plugin].append(node)
        for group in by_plugin.values():
            for first in range(0, len(group) - 1, MAX_JOINED_COUNT):
                try:
                    _join_group(context, group[first : first + MAX_JOINED_COUNT])
                except Decline as decline:
                    context.decline(group[first], str(decline))


def _join_group(context: Context, fc_nodes: list[Node]) -> None:
    post_op_lists = [tuple(fc.attrs.get("post_ops", ())) for fc in fc_nodes]
    most_common = max(post_op_lists, key=post_op_lists.count)
    fc_nodes = [fc for fc, fc_post_ops in zip(fc_nodes, post_op_lists, strict=True) if fc_post_ops == most_common]
    require(len(fc_nodes) > 1, "the FC nodes that share this input all have different post-ops")
    first = fc_nodes[0]
    inputs = [first.input("x"), *(value for fc in fc_nodes for value in layers(fc)[0])]
    attrs = get_shared_attrs(first) | {"post_ops": most_common}
    joined = context.op.node("JoinedFC", inputs, attrs, len(fc_nodes), first.name)
    require_same_plugin(context, fc_nodes, joined)
    context.replace_values({fc.output: result for fc, result in zip(fc_nodes, joined.outputs, strict=True)}, first)
