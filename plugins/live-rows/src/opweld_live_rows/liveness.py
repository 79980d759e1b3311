"""Backward liveness analysis: determines which rows of each value the graph outputs depend on."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from opweld import Context, Node, Value, dims
from opweld_live_rows import margin, nan_propagation, selectors
from opweld_live_rows.dim_reader import DimReader
from opweld_live_rows.row_axes import (
    ATTENTION,
    ATTENTION_TOKEN_AXIS,
    InputAxes,
    InputAxis,
    get_input_axes,
    is_compute_intensive,
)
from opweld_live_rows.selectors import AttendedKeys, GatheredRows, Grid, NonzeroRows, RowSelector

MAX_WINDOW_LAYERS = 4  # each layer widens the receptive field, so that earlier layers have few rows to drop


@dataclass(frozen=True)
class RowSet:
    """The union of the rows that `selectors` select."""

    axis: int
    grid: Grid
    selectors: frozenset[RowSelector]


Demand = RowSet | str  # a string means that all rows are live, and gives the reason


class Liveness:
    """`packable` contains the outputs of compute-intensive nodes and all values computed from them. Only these are
    packed. Selectors read only other values, so no selector depends on a row that it drops.
    """

    def __init__(self, context: Context) -> None:
        self._operators = context.op.operators
        self.packable: set[Value] = set()
        # The values that depend on the inputs' data, not only on their shapes.
        self.data_dependent = {x for x in context.graph.inputs if x.constant is None}
        for node in context.graph.nodes():
            if not self.data_dependent.isdisjoint(node.inputs) and node.op not in ("Shape", "Size"):
                self.data_dependent.update(x for x in node.outputs if x.items is None or x.shape is None)
            if self.is_compute_intensive(node) or not self.packable.isdisjoint(node.inputs):
                self.packable.update(node.outputs)
        self.nodes = [node for node in context.graph.nodes() if node.output in self.packable]
        self.dim_reader = DimReader(context, self.packable)
        self.packing_plans: dict[Node, tuple[RowSet, InputAxes]] = {}  # the nodes that may compute only some rows
        self.key_row_sets: dict[Node, RowSet] = {}
        self.zero_filled_outputs: dict[Value, RowSet] = {}  # outputs whose dead rows are set to zero
        self.refusals: dict[Node, str] = {}
        self._demands: dict[Value, Demand] = {}
        self._nan_refusal = nan_propagation.find_nan_absorption(self.nodes)
        self._key_selectors = self._collect_key_selectors()
        for name, output in zip(context.graph.output_names, context.graph.outputs, strict=True):
            self._add_demand(output, self._get_output_demand(context, name, output))
        for node in reversed(self.nodes):
            self._visit_node(node)

    def is_compute_intensive(self, node: Node) -> bool:
        return is_compute_intensive(node, self._operators)

    def _make_row_set(self, value: Value, axis: int, row_selectors: Iterable[RowSelector]) -> RowSet | None:
        """Returns None if the row set cannot be computed before the first packable node runs."""
        row_set = RowSet(axis, (value.known_shape()[0], value.known_shape()[axis]), frozenset(row_selectors))
        is_precomputable = all(self.packable.isdisjoint(selector.sources) for selector in row_set.selectors)
        return row_set if is_precomputable and all(map(self.dim_reader.can_read, row_set.grid)) else None

    def _may_be_padded(self, attention: Node) -> bool:
        return attention.optional("mask") in self.data_dependent or attention.optional("keep") in self.data_dependent

    def _collect_key_selectors(self) -> dict[Node, AttendedKeys]:
        """Layers with the same masks share one selector, with the maximum of their margins."""
        selector_by_node = {
            node: AttendedKeys.from_node(node)
            for node in self.nodes
            if node.op == ATTENTION and self._may_be_padded(node)
        }
        margins: dict[AttendedKeys, float] = {}
        for node, keys in selector_by_node.items():
            if margins.get(keys) != margin.UNBOUNDED_MARGIN:
                margins[keys] = max(margins.get(keys, 0), margin.compute_mask_margin(node))
        return {node: replace(keys, margin=margins[keys]) for node, keys in selector_by_node.items()}

    def _get_output_demand(self, context: Context, name: str, output: Value) -> Demand:
        reason = f"the output {name!r} contains every row"
        has_padding = self._key_selectors and output in self.packable and not context.is_body
        for axis in range(1, (output.rank or 0) if has_padding else 0):
            keys = self._find_padding_mask(output, axis)
            if keys and (row_set := self._make_row_set(output, axis, [keys.to_unmasked()])):
                if not context.options.skip_padding:
                    return f"{reason}; skip_padding would omit the masked rows"
                self.zero_filled_outputs[output] = row_set
                return row_set
        return reason

    def _find_padding_mask(self, output: Value, axis: int) -> AttendedKeys | None:
        """The mask of the self-attention whose token axis maps to `axis` of `output`."""
        for node in self._iter_row_producers(output, axis):
            if node.op == ATTENTION and _get_token_count(node.input(0)) == _get_token_count(node.input(1)):
                if self._find_projection_input(node.input(0)) is self._find_projection_input(node.input(1)):
                    return self._key_selectors.get(node)
        # A node that mixes rows ended the search. With only one mask, a symbolic length identifies the token axis.
        attention_nodes = [node for node in self.nodes if node.op == ATTENTION]
        length = output.known_shape()[axis]
        if len({self._key_selectors.get(node) for node in attention_nodes}) == 1 and not isinstance(length, int):
            if _get_token_count(attention_nodes[0].input(1)) == length:
                return self._key_selectors.get(attention_nodes[0])
        return None

    def _iter_row_producers(self, value: Value, axis: int) -> Iterator[Node]:
        """Yields the transitive producers of `value` that map rows to rows."""
        pending, seen = [(value, axis)], {value}
        while pending:
            value, axis = pending.pop()
            if (node := value.producer) and value in self.packable and (input_axes := self._get_input_axes(node, axis)):
                yield node
                for index, input_axis in reversed(input_axes.items()):
                    if not input_axis.prepended_axes and node.input(index) not in seen:
                        seen.add(node.input(index))
                        pending.append((node.input(index), input_axis.axis))

    def _find_projection_input(self, heads: Value) -> Value:
        producers = self._iter_row_producers(heads, ATTENTION_TOKEN_AXIS)
        return next((node.input(0) for node in producers if self.is_compute_intensive(node)), heads)

    def _get_input_axes(self, node: Node, axis: int) -> InputAxes | None:
        if node.op == ATTENTION:
            return {0: InputAxis(axis)} if axis == ATTENTION_TOKEN_AXIS else None
        return get_input_axes(node, axis, self._operators)

    def _add_demand(self, value: Value, demand: Demand) -> None:
        if isinstance(demand, RowSet) and not _matches_grid(value, demand):
            demand = "a packed value's rows would be broadcast"
        self._demands[value] = _merge_demands(self._demands.get(value, demand), demand)

    def _visit_node(self, node: Node) -> None:
        demand, *others = [self._demands[value] for value in node.outputs if value in self._demands]
        for other in others:
            demand = _merge_demands(demand, other)
        if isinstance(demand, str):
            demand = self._get_nonzero_demand(node) or demand
        input_axes = self._get_input_axes(node, demand.axis) if isinstance(demand, RowSet) else None
        if isinstance(demand, RowSet) and node.op == ATTENTION and node.output.known_shape()[0] != demand.grid[0]:
            input_axes = None
        input_demands: dict[int, Demand] = {}
        # A node without row inputs computes its single row even if that is dead.
        if isinstance(demand, RowSet) and input_axes:
            self.packing_plans[node] = demand, input_axes
            input_demands = {
                index: replace(demand, axis=input_axis.axis)
                for index, input_axis in input_axes.items()
                if not input_axis.prepended_axes
            }
        else:
            input_demands = self._get_partial_demands(node)
        reason = self._describe_full_demand(node, demand)
        if node.op == ATTENTION:
            input_demands |= self._get_key_demands(node, demand if node in self.packing_plans else reason)
        for index, value in enumerate(node.inputs):
            if value in self.packable:
                self._add_demand(value, input_demands.get(index, reason))

    def _describe_full_demand(self, node: Node, demand: Demand) -> str:
        axes = range(1, min(node.output.rank or 0, 4) - 1)  # candidate token axes
        if isinstance(demand, str) and any(self._get_input_axes(node, axis) for axis in axes):
            return demand
        return f"{node.op} reads every row"

    def _get_nonzero_demand(self, node: Node) -> RowSet | None:
        """If the output is multiplied by a mask, only the rows with a nonzero mask are live."""
        for factor in () if self._nan_refusal else selectors.get_output_factors(node):
            if factor not in self.packable and (match := NonzeroRows.from_broadcast(factor, node.output)):
                # A fully masked query may produce NaN, and 0 * NaN = NaN. In that case all its keys are live.
                grid = node.output.known_shape()[0], node.output.known_shape()[match[0]]
                key_selectors = [
                    keys for attention, keys in self._key_selectors.items() if _get_key_grid(attention) == grid
                ]
                return self._make_row_set(node.output, match[0], [match[1], *key_selectors])
        return None

    def _get_partial_demands(self, node: Node) -> dict[int, Demand]:
        """The demands of an unpacked node on those inputs of which it reads only some rows."""
        row_sets: dict[int, RowSet | None] = {}
        if gathered := selectors.match_row_gather(node):
            row_sets[0] = self._make_row_set(node.input(0), *gathered)
        for index in (1, 2) if node.op == "Where" else ():
            x = node.input(index)
            if x.shape == node.output.shape and (
                match := NonzeroRows.from_broadcast(node.input(0), x, inverted=index == 2)
            ):
                row_sets[index] = self._make_row_set(x, match[0], [match[1]])
        return {index: row_set for index, row_set in row_sets.items() if row_set}

    def _find_window_keys(self, node: Node, demand: Demand) -> AttendedKeys | None:
        """The keys in the sliding windows of the live queries, if the model gathers those queries by index."""
        if isinstance(demand, str) or demand.grid != _get_key_grid(node) or not node.optional("start"):
            return None
        keys = AttendedKeys.from_node(node)
        window_selectors = [selector for selector in demand.selectors if not isinstance(selector, GatheredRows)]
        if len(window_selectors) >= MAX_WINDOW_LAYERS or not all(
            isinstance(selector, AttendedKeys) and selector.queries for selector in window_selectors
        ):
            return None
        if not keys.skips_fully_masked or (
            keys.fully_masked_gives_nan and keys.fill == -math.inf and self._may_be_padded(node)
        ):
            return None
        return replace(
            keys, margin=margin.compute_mask_margin(node), skips_fully_masked=False, queries=demand.selectors
        )

    def _get_key_demands(self, node: Node, demand: Demand) -> dict[int, Demand]:
        window_keys = self._find_window_keys(node, demand)
        keys = window_keys or self._key_selectors.get(node)
        if keys is None:
            return {}
        if self._nan_refusal:
            self.refusals[node] = f"masked keys are computed, since {self._nan_refusal}"
            return {}
        if isinstance(demand, str):
            self.refusals[node] = f"masked queries are computed, since {demand}"
        row_set = RowSet(
            ATTENTION_TOKEN_AXIS, _get_key_grid(node), frozenset([replace(keys, skips_fully_masked=False)])
        )
        if not self.packable.isdisjoint(keys.sources) or not all(map(self.dim_reader.can_read, row_set.grid)):
            self.refusals[node] = "masked keys are computed, since a mask or its shape depends on a matmul's output"
            return {}
        # Extra keys are harmless, and including the query rows lets all three projections read one packed tensor.
        # The query rows also determine whether a fully masked query is live.
        if (
            isinstance(demand, RowSet)
            and demand.grid == row_set.grid
            and (window_keys or keys.skips_fully_masked or keys in demand.selectors)
        ):
            row_set = replace(demand, selectors=demand.selectors | {keys})
        self.key_row_sets[node] = row_set
        return {1: row_set, 2: row_set}


def _get_token_count(heads: Value) -> dims.Dim:
    return heads.known_shape()[ATTENTION_TOKEN_AXIS]


def _get_key_grid(attention: Node) -> Grid:
    return attention.output.known_shape()[0], _get_token_count(attention.input(1))


def _matches_grid(value: Value, row_set: RowSet) -> bool:
    shape, (batch, tokens) = value.known_shape(), row_set.grid
    return shape[row_set.axis] == tokens and (shape[0] == batch or (shape[0] != 1 and dims.fits(shape[:1], (batch,))))


def _merge_demands(a: Demand, b: Demand) -> Demand:
    if isinstance(a, str) or isinstance(b, str):
        return a if isinstance(a, str) else b
    if (a.axis, a.grid) != (b.axis, b.grid):
        return "its consumers select rows along different axes"
    return replace(a, selectors=a.selectors | b.selectors)
