"""FusedAttention(q, Concat(past_k, k), Concat(past_v, v))  ->  CachedAttention(q, k, v, past_k, past_v)

Outputs 1 and 2 are the concatenated keys and values, so a decoding step copies the cache while it reads it. With
UpdateCache instead of Concat, nothing is copied if the past buffer has spare capacity and may be overwritten.
"""

from collections.abc import Mapping, Sequence

from opweld import Builder, Context, Decline, Node, Operator, Recipe, Value, kernel, require
from opweld_attention import operator
from opweld_attention.operator import Inputs
from opweld_native.attention import Cache


def _get_cache(node: Node) -> Cache:
    return Cache(node.input("past_k"), node.input("past_v"), node.optional("held"), node.optional("length"))


def _decompose_cached_attention(op: Builder, node: Node) -> list[Value]:
    operands, cache = Inputs.of(node), _get_cache(node)
    k, v = (
        op.UpdateCache(past, new, cache.held, cache.length) if cache.held else op.Concat(past, new, axis=2)
        for past, new in ((cache.keys, operands.k), (cache.values, operands.v))
    )
    return [op.FusedAttention(*operands._replace(k=k, v=v), **node.attrs), k, v]


CACHED_ATTENTION = Operator(
    "CachedAttention",
    _decompose_cached_attention,
    inputs=[*operator.INPUTS, "past_k", "past_v", "held?", "length?"],
    attributes=operator.FUSED_ATTENTION.attributes,
)


@kernel("CachedAttention", dtypes=["float32"], attributes=operator.ATTRIBUTES)
def cached_attention(node: Node) -> Recipe:
    return operator.build_recipe(node, _get_cache(node))


def fuse_cache_updates(context: Context) -> None:
    order = {node: index for index, node in enumerate(context.graph.nodes())}
    for node in order:
        if (
            node.op == "FusedAttention"
            and (keys := _match_cache_append(node.input("k")))
            and (values := _match_cache_append(node.input("v")))
        ):
            try:
                _fuse_cache_update(context, order, node, keys, values)
            except Decline as decline:
                context.decline(node, str(decline))


def _match_cache_append(x: Value) -> Node | None:
    concat = x.made_by("Concat")
    return (
        concat if concat and len(concat.inputs) == 2 and concat.attrs["axis"] in (2, -2) else x.made_by("UpdateCache")
    )


def _fuse_cache_update(context: Context, order: Mapping[Node, int], node: Node, keys: Node, values: Node) -> None:
    operands = Inputs.of(node)
    require(keys is not values, f"k and v must come from separate cache updates; got one {keys.op}")
    require(not operands.query_rows and not operands.key_rows, "expected unpacked operands; got query_rows or key_rows")
    require(keys.inputs[2:] == values.inputs[2:], "the updates of k and v must share their offset and length inputs")
    inputs = [*operands._replace(k=keys.input(1), v=values.input(1)), keys.input(0), values.input(0), *keys.inputs[2:]]
    require(not _has_dependency(inputs, {keys, values}, order), "another input depends on the concatenated k or v")
    context.require_ours(node)
    fused = context.op.node("CachedAttention", inputs, node.attrs, 3)
    context.replace_values(dict(zip([node.output, keys.output, values.output], fused.outputs, strict=True)), node)


def _has_dependency(values: Sequence[Value | None], sources: set[Node], order: Mapping[Node, int]) -> bool:
    """Whether any of `values` depends on `sources`. `order` only prunes the search, and omits newer nodes."""
    min_index, pending, seen = min(order[node] for node in sources), list(values), set[Node]()
    while pending:
        node = (value := pending.pop()) and value.producer
        if node and node not in seen and order.get(node, min_index) >= min_index:
            seen.add(node)
            pending += node.inputs
    return not sources.isdisjoint(seen)
