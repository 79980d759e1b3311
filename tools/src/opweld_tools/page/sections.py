"""The page's text and tables."""

import importlib.resources
from collections.abc import Sequence

from opweld import Report
from opweld_tools.page.diagram import SMALL_TIME_FRACTION, Row, draw_graph, fold_repeats, merge_small_steps
from opweld_tools.page.markup import Html, make_bar, make_tag
from opweld_tools.profiling import Profile, StepTime

MAX_LISTED_NODES = 100
_HEAD = Html(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def format_page(
    title: str, report: Report, before: Sequence[Row], after: Sequence[Row], profile: Profile | None, request: str
) -> str:
    parts = {
        "time": ("Time per step", _format_times(profile, request)),
        "refusals": ("Near misses", _format_refusals(report)),
        "graphs": ("Graph before and after", _format_graphs(report, before, after)),
        "passes": ("Passes", _format_passes(report)),
    }
    steps = sum(1 for row in after if row.kernel)
    summary = f"{report.nodes_before} nodes became {steps} steps"
    summary += f", which take {profile.seconds * 1e3:.2f} ms." if profile else "."
    if in_python := sum(row.kind == "slow" for row in after):
        summary += f" {in_python} have no native kernel."
    links = [make_tag("a", heading, href=f"#{key}") for key, (heading, _) in parts.items()]
    body = [make_tag("section", make_tag("h2", heading), *content, id=key) for key, (heading, content) in parts.items()]
    style = Html(importlib.resources.files(__package__).joinpath("style.css").read_text("utf-8"))
    head = make_tag("head", _HEAD, make_tag("title", f"{title} - opweld"), make_tag("style", style))
    header = make_tag("header", make_tag("h1", title), make_tag("p", summary, id="summary"), make_tag("nav", *links))
    return "<!DOCTYPE html>\n" + make_tag("html", head, make_tag("body", header, *body), lang="en")


def _format_table(
    headings: Sequence[str], rows: Sequence[Sequence[object]], numeric_columns: Sequence[str] = ()
) -> Html:
    def format_row(kind: str, cells: Sequence[object]) -> Html:
        pairs = zip(headings, cells, strict=True)
        return make_tag(
            "tr", *(make_tag(kind, cell, class_="figure" if name in numeric_columns else "") for name, cell in pairs)
        )

    table = make_tag(
        "table",
        make_tag("thead", format_row("th", headings)),
        make_tag("tbody", *(format_row("td", row) for row in rows)),
    )
    return make_tag("div", table, class_="scrolls")


def _format_times(profile: Profile | None, request: str) -> list[Html]:
    if profile is None:
        return [make_tag("p", "The model was not run. Give it a request with --input or --shape.")]

    def format_steps(steps: Sequence[StepTime], columns: Sequence[str]) -> Html:
        rows = []
        for step in steps:
            fraction = step.seconds / (profile.seconds or 1)
            gflops = f"{step.gflops:.0f}" if step.gflops else ""
            labels = [getattr(step, name) for name in columns]
            rows.append(
                [*labels, step.count, f"{step.seconds * 1e3:.3f}", gflops, f"{fraction:.1%}", make_bar(fraction)]
            )
        numeric_columns = ["steps", "ms", "GFLOP/s", "share"]
        return _format_table([*columns, *numeric_columns, ""], rows, numeric_columns)

    def format_step_tables(steps: Sequence[StepTime], columns: Sequence[str]) -> list[Html]:
        """`steps` start with the slowest."""
        count = max(sum(step.seconds >= SMALL_TIME_FRACTION * profile.seconds for step in steps), 1)
        if not (small := steps[count:]):
            return [format_steps(steps, columns)]
        fraction = sum(step.seconds for step in small) / profile.seconds
        summary = make_tag("summary", f"{len(small)} more under {SMALL_TIME_FRACTION:.0%}, together {fraction:.1%}")
        return [format_steps(steps[:count], columns), make_tag("details", summary, format_steps(small, columns))]

    return [
        make_tag("p", f"Each step's median over {profile.runs} runs of: {request}."),
        *format_step_tables(profile.by_kernel(), ["op", "kernel", "plugin"]),
        make_tag(
            "details",
            make_tag("summary", "By shape"),
            *format_step_tables(profile.by_shape(), ["op", "kernel", "shapes"]),
        ),
    ]


def _format_graphs(report: Report, before: Sequence[Row], after: Sequence[Row]) -> list[Html]:
    reasons: dict[str, str] = {}
    for item in report.passes:
        for refusal in item.declined:
            reasons[refusal.node] = f"{reasons.get(refusal.node, '')}\n{item.name}: {refusal.reason}".lstrip()
    every_step = fold_repeats(after)
    main_steps = merge_small_steps(every_step, reasons)
    drawings = [draw_graph(main_steps, reasons)]
    if len(main_steps) < len(every_step):  # style.css hides the shorter drawing while this one is open
        summary = make_tag("summary", f"Show the steps under {SMALL_TIME_FRACTION:.0%} of the time")
        drawings.insert(0, make_tag("details", summary, draw_graph(every_step, reasons)))
    sides = [
        make_tag("div", make_tag("h3", "As loaded"), draw_graph(fold_repeats(before), {}), id="before"),
        make_tag("div", make_tag("h3", "As it runs"), *drawings, id="after"),
    ]
    note = (
        "A repeated layer is drawn once, with the time of all its copies. Dimensions that the model does not name "
        "are numbered #1, #2 and so on. Point at a row for its node's name."
    )
    return [make_tag("p", note), make_tag("div", *sides, class_="sides")]


def _format_passes(report: Report) -> list[Html]:
    active = [item for item in report.passes if item.applied or item.declined]
    rows = [[item.name, item.plugin, item.applied, len(item.declined), f"{item.seconds * 1e3:.1f}"] for item in active]
    numeric_columns = ["applied", "declined", "ms"]
    return [
        _format_table(["pass", "plugin", *numeric_columns], rows, numeric_columns)
        if rows
        else make_tag("p", "No pass changed the graph.")
    ]


def _format_refusals(report: Report) -> list[Html]:
    groups: dict[tuple[str, str], list[str]] = {}
    for item in report.passes:
        for refusal in item.declined:
            groups.setdefault((f"pass {item.name}", refusal.reason), []).append(f"{refusal.op} {refusal.node}")
    for step in report.steps:
        for kernel, reason in step.declined.items():
            groups.setdefault((f"kernel {kernel}", reason), []).append(f"{step.op} {step.node}")
    rows = []
    for (origin, reason), nodes in groups.items():
        listed = make_tag("ul", *(make_tag("li", node) for node in nodes[:MAX_LISTED_NODES]))
        details = make_tag("details", make_tag("summary", f"{len(nodes)} nodes"), listed)
        rows.append([origin, reason, nodes[0] if len(nodes) == 1 else details])
    return [_format_table(["declined by", "reason", "where"], rows) if rows else make_tag("p", "Nothing was declined.")]
