"""f(x)  ->  MoveRows(f(MoveRows(x, all, live)), live, all), for each subgraph f that has dead rows

A packed tensor has the shape [1, ..., row_count, ...]. Row-wise nodes run on it unchanged.
"""

import functools
from dataclasses import replace

import numpy as np

from opweld import Context, Decline, Node, Value, dims
from opweld_live_rows import nan_propagation
from opweld_live_rows.liveness import Liveness, RowSet
from opweld_live_rows.row_axes import ATTENTION, RESHAPES, get_packed_target
from opweld_live_rows.selectors import AttendedKeys, GatheredRows, Grid, NonzeroRows, RowSelector


def pack_live_rows(context: Context) -> None:
    liveness = Liveness(context)
    packer = _Packer(context, liveness)
    copies = {node: packer.copy_node(node) for node in liveness.nodes}
    outputs = {value: packer.build_output(value) for value in context.graph.outputs if value in liveness.packable}
    if packer.moves_rows:
        try:
            context.replace_values(outputs, packer.first_packed or liveness.nodes[-1])
        except Decline as decline:
            context.decline(liveness.nodes[0], str(decline))
    for node, reason in liveness.refusals.items():
        context.decline(node if node.attached else copies[node], reason)


class _Packer:
    """Builds a copy of the packable subgraph that computes only live rows."""

    def __init__(self, context: Context, liveness: Liveness) -> None:
        self._op, self._liveness = context.op, liveness
        self._copies: dict[Value, Value] = {}
        self._packed: dict[Value, RowSet] = {}
        self._row_counts: dict[tuple[Grid, frozenset[RowSelector]], dims.Dim] = {}
        self.first_packed: Node | None = None
        sources = nan_propagation.find_float_sources(liveness.data_dependent, liveness.nodes, liveness.packing_plans)
        self._exceeds_bound = self._op.Exceeds(*sources, bound=nan_propagation.MAX_SAFE_MAGNITUDE) if sources else None
        self._get_with_rows = functools.cache(self._convert_rows)
        self._get_grid_sizes = functools.cache(self._build_grid_sizes)
        self._get_selected_rows = functools.cache(self._build_selected_rows)
        self._get_union = functools.cache(self._build_union)

    @property
    def moves_rows(self) -> bool:
        return bool(self._packed or self._liveness.zero_filled_outputs)

    def build_output(self, value: Value) -> Value:
        row_set = self._liveness.zero_filled_outputs.get(value)
        if row_set is None:
            return self._get_with_rows(value, None, 0)
        return self._emit_move_rows(self._get_with_rows(value, row_set, 0), row_set, None, value.known_shape())

    def copy_node(self, node: Node) -> Node:
        row_set, input_axes = self._liveness.packing_plans.get(node, (None, {}))
        if (
            row_set
            and not self._liveness.is_compute_intensive(node)
            and not any(node.input(index) in self._packed for index in input_axes)
        ):
            row_set, input_axes = None, {}
        target_row_sets = (
            {index: replace(row_set, axis=input_axis.axis) for index, input_axis in input_axes.items()}
            if row_set
            else {}
        )
        keys = self._liveness.key_row_sets.get(node) if any(x in self._packed for x in node.inputs[1:3]) else None
        if keys:
            target_row_sets |= {1: keys, 2: keys}
        inputs = [
            value
            and self._get_with_rows(
                value, target_row_sets.get(index), input_axes[index].prepended_axes if index in input_axes else 0
            )
            for index, value in enumerate(node.inputs)
        ]
        op, attrs = node.op, node.attrs
        if self._is_redundant_gather(node):
            op, attrs, inputs = "Squeeze", {}, [self._copies[node.input(0)], Value.of(np.zeros(1, np.int64))]
        elif node.op == ATTENTION:
            assert node.schema
            inputs = node.schema.bind_inputs(
                inputs, {"query_rows": self._get_row_mask(row_set), "key_rows": self._get_row_mask(keys)}
            )
        elif row_set and node.op in RESHAPES:
            reshape_target = Value.of(np.array(get_packed_target(node.output, row_set.axis), np.int64))
            op, attrs, inputs = "Reshape", {"allowzero": 0}, [inputs[0], reshape_target]
        copy = Node(op, inputs, attrs, len(node.outputs), node.name)
        self._op.declare(copy)
        for original, copied in zip(node.outputs, copy.outputs, strict=True):
            copied.name, copied.dtype, copied.shape = original.name, original.dtype, original.shape
            copied.items, copied.declared = original.items, original.declared
            self._copies[original] = copied
            if row_set:
                copied.shape, self._packed[original] = self._get_packed_shape(original.known_shape(), row_set), row_set
                self.first_packed = self.first_packed or node
        return copy

    def _is_redundant_gather(self, node: Node) -> bool:
        """Whether `node` gathers one token per sequence from a tensor that is packed to exactly those rows."""
        source = self._packed.get(node.input(0)) if node.op == "Gather" and node.input(1).rank == 0 else None
        return (
            source is not None
            and source.axis == 1
            and source.selectors == {GatheredRows(node)}
            and node not in self._liveness.packing_plans
        )

    def _convert_rows(self, value: Value, target: RowSet | None, prepended_axes: int) -> Value:
        """The copy of `value` with the rows `target`, or with all rows if that is None."""
        source = self._packed.get(value)
        if source == target and not prepended_axes:
            return self._copies.get(value, value)
        if source and (
            target is None or (not prepended_axes and (source.axis, source.grid) == (target.axis, target.grid))
        ):
            return self._emit_move_rows(self._copies[value], source, target, value.known_shape())
        unpacked = self._get_with_rows(value, None, 0)
        unpacked = self._op.Unsqueeze(unpacked, list(range(prepended_axes))) if prepended_axes else unpacked
        return self._emit_move_rows(unpacked, None, target, unpacked.known_shape())

    def _emit_move_rows(self, x: Value, source: RowSet | None, target: RowSet | None, shape: dims.Shape) -> Value:
        row_set = target or source
        assert row_set
        result = self._op.MoveRows(x, self._get_row_mask(source), self._get_row_mask(target), axis=row_set.axis)
        result.dtype, result.shape = x.dtype, self._get_packed_shape(shape, target) if target else shape
        return result

    def _get_row_mask(self, row_set: RowSet | None) -> Value | None:
        return self._get_union(row_set.grid, row_set.selectors) if row_set else None

    def _build_union(self, grid: Grid, selectors: frozenset[RowSelector]) -> Value:
        sets = {selector: self._get_selected_rows(grid, selector) for selector in sorted(selectors, key=repr)}
        fully_masked = [
            rows.producer.outputs[1]
            for selector, rows in sets.items()
            if isinstance(selector, AttendedKeys) and selector.skips_fully_masked and rows.producer
        ]
        drops_masked_rows = any(
            isinstance(selector, NonzeroRows) or (isinstance(selector, AttendedKeys) and selector.floor is None)
            for selector in selectors
        )
        parts = [
            *sets.values(),
            *([self._exceeds_bound] if drops_masked_rows and self._exceeds_bound else []),
            *fully_masked,
        ]
        union = self._op.UniteRows(*parts, blind=len(fully_masked)) if len(parts) > 1 else parts[0]
        union.shape = grid
        return union

    def _build_selected_rows(self, grid: Grid, selector: RowSelector) -> Value:
        if isinstance(selector, AttendedKeys) and selector.queries:
            rows = selector.build_rows(self._op, self._get_grid_sizes(grid), self._get_union(grid, selector.queries))
        else:
            rows = selector.build_rows(self._op, self._get_grid_sizes(grid))
        rows.shape = grid
        return rows

    def _build_grid_sizes(self, grid: Grid) -> Value:
        return self._op.Concat(*map(self._liveness.dim_reader.get_size, grid), axis=0)

    def _get_packed_shape(self, shape: dims.Shape, row_set: RowSet) -> dims.Shape:
        row_count = self._row_counts.setdefault((row_set.grid, row_set.selectors), dims.make_unknown())
        return (1, *shape[1 : row_set.axis], row_count, *shape[row_set.axis + 1 :])
