"""Types, symbolic shapes and the contents of shape tensors, worked out once for all plugins.

Shapes that a file declares for inner values are not used: exporters often get them wrong.
"""

from opweld.errors import Decline
from opweld.ir.graph import Node
from opweld.ir.shapes import fallback, items, rules


def infer_standard(node: Node) -> None:
    """Fill in what is known about the outputs of one of ONNX's operators."""
    rule = rules.RULES.get(node.op)
    if rule is None:
        fallback.infer_with_onnx(node)
        return
    try:
        rule(node)
        items.propagate_items(node)
    except Decline, IndexError, ValueError:
        # Too little is known, or the node is malformed: then its kernel reports the cause.
        fallback.infer_with_onnx(node)
