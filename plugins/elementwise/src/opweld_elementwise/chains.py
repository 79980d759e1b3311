"""f(g(x, y), h(g(x, y)), ...), all element-wise or reductions  ->  Elementwise(x, y, ...)

A chain has one result, and may fork and join on the way to it. It grows from that result towards the inputs.
"""

import heapq
from collections.abc import Collection, Iterator, Mapping

import opweld_native as native
from opweld import ELEMENTWISE, Context, Decline, Node, Priority, Value, require
from opweld_elementwise.operator import build_elementwise
from opweld_native.elementwise import REDUCTIONS


def fuse_chains(context: Context) -> None:
    for members in find_chains(context, ELEMENTWISE | REDUCTIONS.keys()):
        if len(members) > 1:
            try:
                context.replace(members[-1], build_elementwise(context.op, members))
            except Decline as decline:
                context.decline(members[-1], str(decline))


def find_chains(context: Context, ops: Collection[str]) -> Iterator[list[Node]]:
    """The longest chain of `ops` that ends at each node, last node first. Skips nodes that the caller has replaced."""
    node_indices = {node: index for index, node in enumerate(context.graph.nodes()) if node.op in ops}
    # A fused sum of squares rounds differently. This check comes first, because fusion hides the consumers' operators.
    for node in [node for node in node_indices if node.op in REDUCTIONS]:
        try:
            context.require_no_decision(node.output)
        except Decline as decline:
            context.decline(node, str(decline))
            del node_indices[node]
    for root in reversed(node_indices):
        if (
            root.attached
            and root.output.dtype == "float32"
            and (members := _collect_chain(root, node_indices, context))
        ):
            yield members


def _collect_chain(root: Node, node_indices: Mapping[Node, int], context: Context) -> list[Node]:
    """Visits nodes in reverse topological order, so that a value's consumers are decided before its producer."""
    members: list[Node] = []
    pending, seen = [(0, root)], {root}
    while pending:
        node = heapq.heappop(pending)[1]
        try:
            if node is not root:
                _check_intermediate(node.output, members, root.output, node_indices)
            _check_kernel_support([node, *members])
            context.require_ours(node, up_to=Priority.SPECIALIZED)
        except Decline as decline:
            if node is not root and node.output.dtype == "float32":
                context.decline(node, str(decline))
            continue
        members.insert(0, node)
        for producer in (value.producer for value in node.operands):
            if producer and producer in node_indices and producer not in seen:
                seen.add(producer)
                heapq.heappush(pending, (-node_indices[producer], producer))
    has_reduction = any(node.op in REDUCTIONS for node in members)
    if not has_reduction and any(_is_broadcast(node.output, root.output) for node in members):
        # The reduction that justified a broadcast member did not join.
        elementwise_indices = {node: index for node, index in node_indices.items() if node.op not in REDUCTIONS}
        return _collect_chain(root, elementwise_indices, context)
    return members


def _check_intermediate(value: Value, members: list[Node], result: Value, candidates: Collection[Node]) -> None:
    require(not value.is_output, "a chain ends here: the result is a graph output")
    require(all(user in members for user in value.users), "a chain ends here: the result has another consumer")
    require(
        not _is_broadcast(value, result) or _is_from_reduction(value, candidates),
        "a chain ends here: the result is broadcast, and cheaper to compute once",
    )


def _is_from_reduction(value: Value, candidates: Collection[Node]) -> bool:
    """Whether `value` is computed from a reduction. A program with reductions computes each value at its own size."""
    pending, seen = [value], {value}
    while pending:
        if (producer := pending.pop().producer) and producer in candidates:
            if producer.op in REDUCTIONS:
                return True
            pending += set(producer.operands) - seen
            seen.update(producer.operands)
    return False


def _is_broadcast(value: Value, result: Value) -> bool:
    if value.shape is None or result.shape is None:
        return False
    padded = (1,) * (len(result.shape) - len(value.shape)) + value.shape
    return any(dim == 1 and result_dim != 1 for dim, result_dim in zip(padded, result.shape, strict=False))


def _check_kernel_support(members: list[Node]) -> None:
    program = native.ElementwiseProgram()
    for node in members:
        program.add(node)
    program.recipe()
