"""Encoder(f(x[:, i])), Encoder(g(z[:, j])), ...  ->  integer encoders of FindStrings(x, z, ...)

Each step on strings is a Python call. Where f and g only move columns and replace strings, as an imputer does, they
compose with the encoder into one table per column, and a single call looks up all columns.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opweld import (
    Array,
    Builder,
    Context,
    Decline,
    Implementation,
    Node,
    Operator,
    Priority,
    RunError,
    Value,
    dims,
    kernel,
)
from opweld_ml import encoders

RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
LABEL_ENCODERS = (encoders.LABEL_ENCODER, encoders.CATEGORY_MAPPER)
NOT_FOUND = -1


class Column(NamedTuple):
    """`table.get(text, default)` of each text in one column of an input. A `default` of None is the text itself."""

    input_index: int
    column_index: int
    table: Mapping[str, Any]
    default: Any

    def map_text(self, text: str) -> Any:
        return self.table.get(text, text if self.default is None else self.default)

    def compose_table(self, table: Mapping[Any, Any], default: Any) -> Column:
        """This column, followed by `table.get(element, default)`."""
        composed = {text: table.get(element, default) for text, element in self.table.items()}
        if self.default is None:
            return self._replace(table={**table, **composed} if composed else table, default=default)
        return self._replace(table=composed, default=table.get(self.default, default))


class Lookup(NamedTuple):
    """One output of FindStrings: the indices that an encoder's input has in its keys, or NOT_FOUND."""

    columns: Sequence[Column]
    row_shape: Sequence[int]
    strict_encoder: str  # the node that refuses unknown strings, if any


def _map_columns(function: Callable[..., Column | None], *operands: Any) -> Array | None:
    """Applies `function` with broadcasting. Returns None if it does for any column."""
    result: Array = np.frompyfunc(function, len(operands), 1)(*operands)
    return None if any(column is None for column in result.flat) else result


def _select_column(mask: Column, if_true: Column | str, if_false: Column | str) -> Column | None:
    """Where, if all of its operands are constants or functions of one column."""
    columns = [item for item in (mask, if_true, if_false) if isinstance(item, Column)]
    if any(column[:2] != mask[:2] for column in columns):
        return None
    table = {}
    for text in (text for column in columns for text in column.table):
        chosen = if_true if mask.map_text(text) else if_false
        table[text] = chosen.map_text(text) if isinstance(chosen, Column) else chosen
    chosen = if_true if mask.default else if_false
    return mask._replace(table=table, default=chosen.default if isinstance(chosen, Column) else chosen)


def _cast_to_bool(column: Column) -> Column:
    return column.compose_table({element: bool(element) for element in (*column.table.values(), column.default)}, False)


def _trace_node(node: Node, traced: Mapping[Value, Array]) -> Array | None:
    """The columns of the node's output, as an array whose first axis has size 1 and stands for the batch."""
    operands: list[Any] = [traced.get(value, value.constant) for value in node.operands]
    x, shape = operands[0], node.output.shape
    if any(operand is None for operand in operands) or not shape or (row_shape := dims.static(shape[1:])) is None:
        return None
    if node.op in ("Equal", "Where"):
        if any(x.rank != len(shape) if x in traced else x.known_constant().size != 1 for x in node.operands):
            return None
        if node.op == "Where":
            return _map_columns(_select_column, *operands) if node.input(0) in traced else None
        x, other = operands if node.input(0) in traced else operands[::-1]
        is_text = isinstance(text := other.flat[0], str)
        return _map_columns(lambda column: column.compose_table({text: True}, False), x) if is_text else None
    if node.input(0) not in traced:
        return None
    if node.op in RESHAPES:
        return x.reshape(1, *row_shape) if math.prod(row_shape) == x.size else None
    if node.op == "Concat" and node.attrs["axis"] % x.ndim and all(value in traced for value in node.operands):
        is_valid = len({tuple(np.delete(item.shape, node.attrs["axis"])) for item in operands}) == 1
        return np.concatenate(operands, node.attrs["axis"]) if is_valid else None
    if node.op == "Gather" and (axis := node.attrs["axis"] % x.ndim) and node.input(1) not in traced:
        is_valid = ((-x.shape[axis] <= operands[1]) & (operands[1] < x.shape[axis])).all()
        return x.take(operands[1], axis) if is_valid else None
    if node.op == "Cast" and node.output.dtype == "bool" and node.input(0).dtype in ("int64", "int32"):
        return _map_columns(_cast_to_bool, x)
    if node.op in LABEL_ENCODERS and node.input(0).dtype == "object":
        keys, values = encoders.read_table(node)
        *elements, default = values.tolist()
        table = {key: elements[index] for key, index in encoders.build_index(keys).items()}
        return _map_columns(lambda column: column.compose_table(table, default), x)
    return None


def _trace_columns(inputs: Sequence[Value], nodes: Sequence[Node]) -> dict[Value, Array]:
    traced: dict[Value, Array] = {}
    for input_index, x in enumerate(inputs):
        shape = (1, *(dims.static(x.known_shape()[1:]) or ()))
        columns = (Column(input_index, index, {}, None) for index in range(math.prod(shape)))
        traced[x] = np.fromiter(columns, object).reshape(shape)
    for node in nodes:
        if not traced.keys().isdisjoint(node.operands) and (result := _trace_node(node, traced)) is not None:
            if result.size:
                traced[node.output] = result
    return traced


def _find_encoders(context: Context, traced: Mapping[Value, Array]) -> list[Node]:
    """The encoders of traced strings, except those that only such encoders depend on, like an imputer's mask."""
    found, live_values = [], set[Value | None](context.graph.outputs)
    for node in reversed(context.graph.nodes()):
        if live_values.isdisjoint(node.outputs):
            continue
        if (
            node.op in (*LABEL_ENCODERS, encoders.ONE_HOT)
            and node.input(0) in traced
            and node.input(0).dtype == "object"
        ):
            try:
                context.require_ours(node, up_to=Priority.PYTHON)
                found.append(node)
                continue
            except Decline as decline:
                context.decline(node, str(decline))
        live_values.update(node.inputs)
    return found


def _make_lookup(encoder: Node, columns: Array) -> Lookup:
    is_one_hot = encoder.op == encoders.ONE_HOT
    indices = (
        encoders.index_categories(encoder) if is_one_hot else encoders.build_index(encoders.read_table(encoder).keys)
    )
    strict_encoder = str(encoder) if is_one_hot and not encoder.attrs["zeros"] else ""
    return Lookup(
        [column.compose_table(indices, NOT_FOUND) for column in columns.flat], columns.shape[1:], strict_encoder
    )


def _encode_indices(op: Builder, encoder: Node, indices: Value) -> Value:
    if encoder.op != encoders.ONE_HOT:
        return op.Gather(encoders.read_table(encoder).values, indices)  # NOT_FOUND selects the default, which is last
    categories = list(range(len(encoder.attrs["cats_strings"])))
    return op.like(encoder, [indices], cats_strings=None, cats_int64s=categories).output


def fuse_string_columns(context: Context) -> None:
    inputs = [
        x
        for x in context.graph.inputs
        if x.dtype == "object" and x.shape and all(isinstance(size, int) and size > 0 for size in x.shape[1:])
    ]
    if not inputs or not (found := _find_encoders(context, traced := _trace_columns(inputs, context.graph.nodes()))):
        return
    if len(found) == 1 and found[0].input(0).producer is None:
        return
    lookups = [_make_lookup(encoder, traced[encoder.input(0)]) for encoder in found]
    outputs = context.op.node("FindStrings", inputs, {"lookups": lookups}, len(lookups)).outputs
    pairs = zip(found, outputs, strict=True)
    context.replace_values(
        {node.output: _encode_indices(context.op, node, indices) for node, indices in pairs}, found[0]
    )


def _decompose_lookup(op: Builder, inputs: Sequence[Value], lookup: Lookup) -> Value:
    parts = []
    for input_index, column_index, table, default in lookup.columns:
        entries = table or {"": default}
        attrs = {"keys_strings": list(entries), "values_int64s": list(entries.values()), "default_int64": default}
        texts = op.Gather(op.Flatten(inputs[input_index], axis=1), [column_index], axis=1)
        parts.append(op.node(encoders.LABEL_ENCODER, [texts], attrs).output)
    return op.Reshape(op.Concat(*parts, axis=1), [-1, *lookup.row_shape])


def _infer_indices(node: Node) -> None:
    for output, lookup in zip(node.outputs, node.attrs["lookups"], strict=True):
        row_count = node.input(lookup.columns[0].input_index).known_shape()[0]
        output.dtype, output.shape = np.dtype(np.int64), (row_count, *lookup.row_shape)


OPERATOR = Operator(
    "FindStrings",
    lambda op, node: [_decompose_lookup(op, node.operands, lookup) for lookup in node.attrs["lookups"]],
    _infer_indices,
    inputs=["*texts"],
    attributes=["lookups"],
)


@kernel("FindStrings")
def find_strings(node: Node) -> Implementation:
    find, node_name = encoders.import_extension().ColumnFinder(node.attrs["lookups"]).find_strings, str(node)

    def find_indices(*inputs: Array) -> Any:
        try:
            return find(inputs)
        except KeyError as error:
            raise encoders.make_unknown_category_error(*error.args) from None
        except ValueError as error:
            raise RunError(f"{node_name}: {error}") from None

    return find_indices
