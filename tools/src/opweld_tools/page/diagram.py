"""Draws a graph as a list of its nodes, producers first, with their edges in lanes beside it."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opweld import Graph, Node
from opweld.tooling import StepReport, sort_nodes
from opweld_tools.page.dimensions import ShapeFormatter, strip_dimension_numbers
from opweld_tools.page.folding import find_repeats
from opweld_tools.page.markup import Html, make_bar, make_tag
from opweld_tools.profiling import StepTime

MAX_ROWS = 3000
SMALL_TIME_FRACTION = 0.01  # of the time
ROW_HEIGHT, LANE_WIDTH, MAX_WIDTH = 24, 11, 130  # in pixels; style.css has the same height


@dataclass(frozen=True)
class Row:
    label: str
    node: str = ""
    detail: str = ""
    kernel: str = ""
    seconds: float | None = None
    sources: tuple[int, ...] = ()  # the indices of the producers' rows
    kind: str = ""  # classes of style.css


def build_rows(
    graph: Graph, formatter: ShapeFormatter, steps: Mapping[Node, StepReport], times: Mapping[Node, StepTime]
) -> list[Row]:
    rows = [
        Row("input", value.name, f"{value.name} {formatter.format_value(value)}", kind="end") for value in graph.inputs
    ]
    row_indices = {value: index for index, value in enumerate(graph.inputs)}
    node_indices = {node: index for index, node in enumerate(graph.nodes())}
    # Values that all layers consume, such as a mask, go first, so that the first layer matches the others.
    values = (value for node in node_indices for value in node.outputs if len(value.users) > 2)
    shared = [value for value in values if np.ptp([node_indices[user] for user in value.users]) > len(node_indices) / 2]
    for node in sort_nodes([*shared, *graph.outputs]):
        sources = tuple(row_indices[value] for value in node.operands if value in row_indices)
        row = Row(
            node.op, node.name, formatter.format_node(node), sources=sources, kind="minor" if node.output.items else ""
        )
        if step := steps.get(node):
            kernel = step.runner + ("" if step.native else " (Python)") if step.kernel else "no kernel"
            row = dataclasses.replace(row, label=step.label, kernel=kernel, kind=row.kind if step.native else "slow")
        if time := times.get(node):
            row = dataclasses.replace(row, detail=time.shapes, seconds=time.seconds)
        row_indices |= dict.fromkeys(node.outputs, len(rows))
        rows.append(row)
    for value, name in zip(graph.outputs, graph.output_names, strict=True):
        rows.append(
            Row("output", name, name, sources=(row_indices[value],) if value in row_indices else (), kind="end")
        )
    return rows


def fold_repeats(rows: Sequence[Row]) -> list[Row]:
    """Each repeat is shown once, under a heading, with the times of all its instances added up."""
    repeats = {
        item.start: item
        for item in find_repeats([(row.label, strip_dimension_numbers(row.detail), row.kernel) for row in rows])
    }
    result: list[Row] = []
    row_indices: list[int] = []
    while (start := len(row_indices)) < len(rows):
        period, count = repeats[start][1:] if start in repeats else (1, 1)
        if count > 1:
            result.append(Row(f"Repeated {count} times", kind="heading layer"))
        row_indices += [*range(len(result), len(result) + period)] * count
        for offset in range(start, start + period):
            row, instances = rows[offset], rows[offset : start + period * count : period]
            seconds = row.seconds and sum(item.seconds or 0 for item in instances)
            kind = f"{row.kind} layer" if count > 1 else row.kind
            result.append(
                dataclasses.replace(row, seconds=seconds, kind=kind, sources=tuple(row_indices[i] for i in row.sources))
            )
    return result


def merge_small_steps(rows: Sequence[Row], retained: Collection[str]) -> list[Row]:
    """Neighbours that each take little time become one row. Steps in Python stay, as do the nodes in `retained`."""
    min_seconds = SMALL_TIME_FRACTION * sum(row.seconds or 0 for row in rows)

    def is_small(row: Row) -> bool:
        return (
            row.seconds is not None
            and row.seconds < min_seconds
            and "slow" not in row.kind
            and row.node not in retained
        )

    result: list[Row] = []
    row_indices: list[int] = []
    for (small, in_layer), neighbours in itertools.groupby(rows, lambda row: (is_small(row), "layer" in row.kind)):
        run = list(neighbours)
        for group in [run] if small else [[row] for row in run]:
            row_indices += [len(result)] * len(group)
            sources = tuple({row_indices[source] for row in group for source in row.sources} - {len(result)})
            row = group[0]
            if len(group) > 1:
                labels, seconds = dict.fromkeys(row.label for row in group), sum(row.seconds or 0 for row in group)
                kind = "minor layer" if in_layer else "minor"
                row = Row(f"{len(group)} small steps", detail=", ".join(labels), seconds=seconds, kind=kind)
            result.append(dataclasses.replace(row, sources=sources))
    return result


def draw_graph(rows: Sequence[Row], refusals: Mapping[str, str]) -> Html:
    """`refusals` maps a node's name to the reasons why passes declined it."""
    overflow_note = [make_tag("p", f"{len(rows) - MAX_ROWS} more rows are left out.")] if len(rows) > MAX_ROWS else []
    rows = rows[:MAX_ROWS]
    max_seconds = max((row.seconds or 0 for row in rows), default=0)
    lines = [_draw_row(row, max_seconds, refusals.get(row.node, "")) for row in rows]
    return make_tag("div", make_tag("div", _draw_edges(rows), make_tag("ol", *lines), class_="graph"), *overflow_note)


def _draw_row(row: Row, max_seconds: float, refusal: str) -> Html:
    parts = [
        make_tag("b", row.label),
        make_tag("span", row.kernel, class_="kernel"),
        make_tag("span", row.detail, class_="detail"),
    ]
    if refusal:
        parts.insert(1, make_tag("a", "near miss", href="#refusals", class_="miss"))
    if row.seconds is not None:
        parts += [
            make_tag("span", f"{row.seconds * 1e3:.3f} ms", class_="time"),
            make_bar(row.seconds / (max_seconds or 1)),
        ]
    return make_tag("li", *parts, class_=row.kind, title="\n".join(filter(None, [row.node, row.detail, refusal])))


def _draw_edges(rows: Sequence[Row]) -> Html:
    last_consumer = {source: index for index, row in enumerate(rows) for source in row.sources}
    busy_until: list[int] = []
    lanes: list[int] = []
    for index, row in enumerate(rows):
        # Staying in the lane of an operand keeps a chain straight.
        choices = [*sorted(lanes[source] for source in row.sources), *range(len(busy_until))]
        lane = next((item for item in choices if busy_until[item] <= index), len(busy_until))
        busy_until[lane : lane + 1] = [last_consumer.get(index, index)]
        lanes.append(lane)
    lane_width = min(LANE_WIDTH, MAX_WIDTH / max(len(busy_until), 1))
    points = [(round(6 + lane * lane_width, 1), int((index + 0.5) * ROW_HEIGHT)) for index, lane in enumerate(lanes)]
    paths, dots = [], []
    for row, (x, y) in zip(rows, points, strict=True):
        for x0, y0 in (points[source] for source in row.sources):
            paths.append(f"M{x0} {y0}V{y - ROW_HEIGHT // 2}Q{x0} {y} {x} {y}")
        if "heading" not in row.kind:
            dots.append(make_tag("circle", cx=x, cy=y, r=3.5, class_=row.kind))
    size = {"width": round(8 + lane_width * len(busy_until)), "height": len(rows) * ROW_HEIGHT}
    return make_tag("svg", make_tag("path", d="".join(paths)), *dots, role="presentation", **size)
