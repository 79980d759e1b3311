"""Which inputs a request leaves unused because of the If branch that it selects."""

from opweld.ir.graph import Graph, Node, Value

Condition = tuple[int, bool]  # the index of a graph input on which an If branches, and its value


def find_unused_inputs(graph: Graph) -> dict[Condition, set[int]]:
    """For each condition, the indices of the inputs that are read only by branches that do not run."""
    unused: dict[Condition, set[int]] = {}
    for condition_index, condition in enumerate(graph.inputs):
        if_nodes = {node for node in condition.users if node.op == "If" and node.input(0) is condition}
        for selected, branch in ((True, "then_branch"), (False, "else_branch")) if if_nodes else ():
            unused[condition_index, selected] = {
                index
                for index, value in enumerate(graph.inputs)
                if value is not condition
                and not value.is_output
                and all(node in if_nodes and not _is_read_by_branch(value, node, branch) for node in value.users)
            }
    return unused


def _is_read_by_branch(value: Value, node: Node, branch: str) -> bool:
    captures = zip(node.operands[1:], node.attrs[branch].inputs, strict=True)
    return any(outer is value and (inner.users or inner.is_output) for outer, inner in captures)
