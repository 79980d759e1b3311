"""Operators on a KV cache, [batch, heads, tokens, head_size], with ragged lengths or unused capacity.

UpdateCache(past, new, held, length) = for each sequence: past[:held], then new, then zeros
ShiftCache(cache, shifts, length)    = for each sequence: cache[shift:], then zeros

Their definitions in standard operators copy the cache several times.
"""

import opweld_native as native
from opweld import Builder, Node, Operator, Recipe, Value, dims, kernel
from opweld_native import attention


def get_token_count(op: Builder, x: Value) -> Value:
    """The number of tokens, as a scalar."""
    return op.Gather(op.Shape(x), 2)


def _gather_tokens(op: Builder, x: Value, indices: Value) -> Value:
    """Gathers tokens by `indices`, [batch, tokens]. An index past the end selects zeros."""
    token_major = op.Pad(op.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, 0, 0, 0, 1, 0, 0])
    gathered = op.GatherND(token_major, op.Unsqueeze(op.Min(indices, get_token_count(op, x)), [2]), batch_dims=1)
    return op.Transpose(gathered, perm=[0, 2, 1, 3])


def _define_update_cache(op: Builder, node: Node) -> Value:
    past, new, past_lengths, length = node.operands
    capacity, past_lengths = get_token_count(op, past), op.Unsqueeze(past_lengths, [1])
    indices = op.Range(0, op.Max(capacity, length), 1)
    sources = op.Where(op.Less(indices, past_lengths), indices, op.Add(op.Sub(indices, past_lengths), capacity))
    return _gather_tokens(op, op.Concat(past, new, axis=2), sources)


def _define_shift_cache(op: Builder, node: Node) -> Value:
    cache, shifts, length = node.operands
    return _gather_tokens(op, cache, op.Add(op.Unsqueeze(shifts, [1]), op.Range(0, length, 1)))


def _infer_cache(node: Node) -> None:
    source = node.input("new" if node.op == "UpdateCache" else "cache")
    batch, heads, _, head_size = source.known_shape()
    node.output.dtype, node.output.shape = source.dtype, (batch, heads, dims.make_unknown(), head_size)


OPERATORS = [
    Operator("UpdateCache", _define_update_cache, _infer_cache, inputs=["past", "new", "held", "length"]),
    Operator("ShiftCache", _define_shift_cache, _infer_cache, inputs=["cache", "shifts", "length"]),
]


@kernel("UpdateCache", dtypes=native.ELEMENT_TYPES)
def update_cache(node: Node) -> Recipe:
    return attention.update_cache(*node.operands)


@kernel("ShiftCache", dtypes=native.ELEMENT_TYPES)
def shift_cache(node: Node) -> Recipe:
    return attention.shift_cache(*node.operands)


KERNELS = [update_cache, shift_cache]
