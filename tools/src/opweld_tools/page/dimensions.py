"""Shapes with the model's names for their dimensions."""

import re

from opweld import Node, Value, dims

_NUMBERED = re.compile(r"#\d+")


class ShapeFormatter:
    """Numbers unnamed dimensions in order of appearance, so that equal ones can be recognized."""

    def __init__(self) -> None:
        self._numbers: dict[dims.Dim, int] = {}

    def format_value(self, value: Value) -> str:
        return "[...]" if value.shape is None else f"[{', '.join(map(self._format_dim, value.shape))}]"

    def format_node(self, node: Node) -> str:
        """Formats the output and any weights. Names are long, and the other operands have their own rows."""
        weights = next(
            (value for value in node.operands if value.constant is not None and value.constant.ndim > 1), None
        )
        return self.format_value(node.output) + (f", weights {self.format_value(weights)}" if weights else "")

    def _format_dim(self, dim: dims.Dim) -> str:
        return f"#{self._numbers.setdefault(dim, len(self._numbers) + 1)}" if "?" in repr(dim) else repr(dim)


def strip_dimension_numbers(text: str) -> str:
    """Lets layers compare equal although each has its own unnamed dimensions."""
    return _NUMBERED.sub("#", text)
