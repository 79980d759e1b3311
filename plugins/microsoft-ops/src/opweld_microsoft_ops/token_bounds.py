"""TokenBounds(last_indices, query_count, new_key_count, unpadded_counts?): where a step's tokens lie in a KV cache.

Its definition is a dozen steps on a few integers, which cost a short decoding step as much as its attention.
"""

import numpy as np
from onnx import TensorProto

from opweld import Builder, Node, Operator, Recipe, Value, kernel, require
from opweld_native import attention


def reshape_as_int64(op: Builder, x: Value, shape: list[int]) -> Value:
    return op.Reshape(op.Cast(x, to=TensorProto.INT64), np.array(shape, np.int64))


def _define_token_bounds(op: Builder, node: Node) -> list[Value]:
    """Returns the queries' positions, the past lengths, and the last key that each query attends to."""
    last_indices, query_count = reshape_as_int64(op, node.input("last_indices"), [-1, 1]), node.input("query_count")
    total_lengths = op.Add(last_indices, 1)
    if counts := node.optional("unpadded_counts"):
        unpadded_counts = reshape_as_int64(op, counts, [-1, 1])
    else:  # a first prompt may be padded on the right
        unpadded_counts = op.Min(op.Max(total_lengths, 0), query_count)
    positions = op.Add(op.Sub(total_lengths, unpadded_counts), op.Range(0, query_count, 1))
    past_lengths = op.Reshape(op.Sub(total_lengths, op.Min(unpadded_counts, node.input("new_key_count"))), [-1])
    limit = op.Unsqueeze(op.Min(positions, last_indices) if node.attrs["causal"] else last_indices, [1, 3])
    return [positions, past_lengths, limit]


OPERATOR = Operator(
    "TokenBounds",
    _define_token_bounds,
    inputs=["last_indices", "query_count", "new_key_count", "unpadded_counts?"],
    attributes=["causal"],
)


@kernel("TokenBounds", dtypes=["int32"])
def token_bounds(node: Node) -> Recipe:
    require(not node.optional("unpadded_counts"), "expected no unpadded_counts; got that input")
    return attention.token_bounds(*node.operands, causal=bool(node.attrs["causal"]))
