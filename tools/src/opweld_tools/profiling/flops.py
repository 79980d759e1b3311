"""The shapes and the FLOP count of a node."""

import math
from collections.abc import Callable

from opweld import Builder, Decline, ModelError, Node, Value, dims
from opweld.tooling import sort_nodes

MAX_OPERAND_SHAPES = 2


def count_flops(op: Builder, node: Node, run_count: int | None) -> int | None:
    """Returns None if the count is unknown. `run_count` is None if the node ran with several shapes."""
    try:
        flops = 2 * _count_multiply_adds(op, node)
    except Decline, ModelError:
        return None
    return None if flops and run_count is None else flops * (run_count or 0)


def expand_definition(op: Builder, node: Node) -> list[Node]:
    parts = sort_nodes(op.expand(node), only_new=True)
    for part in parts:
        part.attached = True  # or each part's definition would include the earlier parts again
    return parts


def format_shapes(node: Node) -> str:
    """Formats the main operands and the output, such as "[8,384] [384,1536] > [8,1536]"."""

    def format_shape(value: Value) -> str:
        if value.shape is None:
            return "?"
        return "[" + ",".join(str(dim) if isinstance(dim, int) else "?" for dim in value.shape) + "]"

    operands = [format_shape(value) for value in node.operands if (value.rank or 0) > 1][:MAX_OPERAND_SHAPES]
    return f"{' '.join(operands)} > {format_shape(node.output)}".removeprefix(" > ")


def _count_multiply_adds(op: Builder, node: Node) -> int:
    """A fused operator counts as its definition does, even where its kernel needs fewer (Winograd, causal masks)."""
    if op.is_fused(node.op):
        return sum(_count_multiply_adds(op, part) for part in expand_definition(op, node))
    return _MULTIPLY_ADD_COUNTERS[node.op](node) if node.op in _MULTIPLY_ADD_COUNTERS else 0


def _count_elements(value: Value, axes: slice = slice(None)) -> int:
    sizes = dims.static(value.known_shape()[axes])
    if sizes is None:
        raise Decline(f"expected a static shape; got {value.shape}")
    return math.prod(sizes)


def _count_matmul(node: Node) -> int:
    return _count_elements(node.output) * _count_elements(node.input(0), slice(-1, None))


def _make_convolution_counter(weight_index: int) -> Callable[[Node], int]:
    return lambda node: _count_elements(node.output) * _count_elements(node.input(weight_index), slice(1, None))


def _count_attention(node: Node) -> int:
    key_count = sum(_count_elements(value, slice(-2, -1)) for value in (node.input(1), node.optional(4)) if value)
    return (_count_elements(node.input(0)) + _count_elements(node.output)) * key_count


def _count_recurrent(node: Node) -> int:
    return _count_elements(node.input(0), slice(2)) * (_count_elements(node.input(1)) + _count_elements(node.input(2)))


_MULTIPLY_ADD_COUNTERS: dict[str, Callable[[Node], int]] = {
    **dict.fromkeys(["MatMul", "MatMulInteger", "QLinearMatMul"], _count_matmul),
    **dict.fromkeys(["Conv", "ConvInteger"], _make_convolution_counter(1)),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], _count_recurrent),
    "Attention": _count_attention,
    "ConvTranspose": lambda node: _count_elements(node.input(0)) * _count_elements(node.input(1), slice(1, None)),
    "Gemm": lambda node: _count_elements(node.input(0)) * _count_elements(node.output, slice(1, None)),
    "QLinearConv": _make_convolution_counter(3),
}
