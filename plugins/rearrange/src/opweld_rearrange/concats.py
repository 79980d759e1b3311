"""Concat(a, Concat(b, Concat(c, d))) on one axis  ->  Concat(a, b, c, d)

An unrolled loop that appends one frame at a time would otherwise copy its first frame once per iteration.
"""

from collections import Counter

from opweld import Context, Decline, Node, Priority, Value


def _is_nested(value: Value, outer: Node) -> bool:
    inner = value.made_by("Concat")
    if inner is None or not value.rank or len(value.users) > 1 or value.is_output:
        return False
    return bool((inner.attrs["axis"] - outer.attrs["axis"]) % value.rank == 0)


def _collect_parts(outer: Node, context: Context) -> list[Value]:
    parts, pending = [], [(outer.output, True)]
    while pending:
        value, is_nested = pending.pop()
        if not is_nested or (node := value.producer) is None:
            parts.append(value)
            continue
        context.require_ours(node, up_to=Priority.LIBRARY)
        counts = Counter(node.operands)  # expanding a repeated operand would double the parts at each level
        pending += [(item, counts[item] == 1 and _is_nested(item, node)) for item in reversed(node.operands)]
    return parts


def flatten_concats(context: Context) -> None:
    for node in reversed(context.graph.nodes()):
        if node.op == "Concat" and node.attached and any(_is_nested(value, node) for value in node.operands):
            try:
                if (parts := _collect_parts(node, context)) != node.operands:
                    context.replace(node, context.op.like(node, parts).output)
            except Decline as decline:
                context.decline(node, str(decline))
