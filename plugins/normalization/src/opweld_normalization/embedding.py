"""norm(Gather(table, ids) + Gather(table2, ids2) + ... + other)  ->  EmbedNorm(scale, bias, other, table, ids, ...)"""

import functools

from opweld import Builder, Context, Node, Operator, Recipe, Rows, Value, kernel, require, rule
from opweld_native.norms import embedding_norm
from opweld_normalization import norms

FIRST_TABLE = 3
MAX_DEPTH = 8


def _decompose_embed_norm(op: Builder, node: Node) -> Value:
    lookups = [op.Gather(node.input(index), node.input(index + 1)) for index in range(FIRST_TABLE, len(node.inputs), 2)]
    summed = functools.reduce(op.Add, [*filter(None, [node.optional(2)]), *lookups])
    return norms.build_norm(op, node, summed, node.input(0), node.optional(1))


def _get_rows(node: Node) -> Rows:
    tables = range(FIRST_TABLE, len(node.inputs), 2)
    return Rows((node.output.rank or 0) - 1, parameters=tuple(tables), indices=tuple(index + 1 for index in tables))


EMBED_NORM = Operator(
    "EmbedNorm",
    _decompose_embed_norm,
    rows=_get_rows,
    inputs=["scale", "bias?", "addend?", "*lookups"],
    attributes=norms.ATTRIBUTES,
)


@kernel("EmbedNorm", dtypes=["float32"])
def embed_norm(node: Node) -> Recipe:
    lookups = [(node.input(index), node.input(index + 1)) for index in range(FIRST_TABLE, len(node.inputs), 2)]
    require(node.attrs["axis"] == -1, f"axis must be -1; got {node.attrs['axis']}")
    attributes = {name: node.attrs[name] for name in ("epsilon", "centers")}
    return embedding_norm(lookups, node.optional("addend"), node.input("scale"), node.optional("bias"), **attributes)


def _has_single_consumer(value: Value) -> bool:
    return len(value.users) == 1 and not value.is_output


def _collect_addends(value: Value, depth: int = 0) -> list[Value]:
    add = value.made_by("Add")
    if add is None or not _has_single_consumer(value) or depth == MAX_DEPTH or add.input(0) is add.input(1):
        return [value]
    return [term for operand in add.operands for term in _collect_addends(operand, depth + 1)]


def _match_lookup(term: Value, summed: Value) -> Node | None:
    gather = term.made_by("Gather")
    if gather is None or gather.attrs["axis"] != 0 or not _has_single_consumer(term):
        return None
    table = gather.input(0).shape
    return gather if table is not None and len(table) == 2 and table[1] == summed.known_shape()[-1] else None


@rule(lambda op, summed, scale, bias: op(norms.NORMS, summed, scale, bias))
def _embed_norm(
    op: Builder, node: Node, summed: Value, scale: Value, bias: Value | None, context: Context
) -> Value | None:
    terms = _collect_addends(summed)
    lookups = [gather for term in terms if (gather := _match_lookup(term, summed))]
    if not lookups:
        return None
    attributes = norms.get_attributes(node)
    require(attributes["axis"] == -1, f"axis must be -1; got {attributes['axis']}")
    if len(terms) > 2:  # the fusion reorders the additions
        context.require_no_decision(node.output)
    others = [term for term in terms if not _match_lookup(term, summed)]
    other = functools.reduce(op.Add, others) if others else None
    return op.EmbedNorm(scale, bias, other, *(value for gather in lookups for value in gather.inputs), **attributes)


RULES = [_embed_norm]
