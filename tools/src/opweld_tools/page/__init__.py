"""The page of `opweld explain --html`: one file, with no script, that fetches nothing."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from opweld import Node, SessionOptions
from opweld.tooling import Compilation, ModelLike, open_atomically
from opweld_tools.page import diagram, sections
from opweld_tools.page.dimensions import ShapeFormatter
from opweld_tools.profiling import StepTime, profile_compilation

PROFILE_SECONDS = 1.0


def write_page(
    model: ModelLike,
    path: str | os.PathLike[str],
    options: SessionOptions | None = None,
    input_feed: Mapping[str, Any] | None = None,
) -> None:
    """Writes the graph before and after the passes, their refusals, and, with `input_feed`, the time per step."""
    compilation, profile = Compilation(model, options, input_feed), None
    graph, source, feeds = compilation.graph, compilation.source, compilation.feeds
    source.check_output_path(path)
    formatter = ShapeFormatter()
    before = diagram.build_rows(graph, formatter, {}, {})
    times: dict[Node, StepTime] = {}
    if input_feed is None:
        compilation.run_passes()
        steps = {node: compilation.describe_node(node) for node in graph.nodes()}
    else:
        profile = profile_compilation(compilation, PROFILE_SECONDS)
        for step, time in zip(compilation.schedule.steps, profile.steps, strict=True):
            times[step.node] = replace(time, shapes=formatter.format_node(step.node)) if "?" in time.shapes else time
        profile = replace(profile, steps=list(times.values()))
        steps = {node: replace(compilation.describe_node(node), variant=time.variant) for node, time in times.items()}
    after = diagram.build_rows(graph, formatter, steps, times)
    title = Path(os.fspath(model)).name if isinstance(model, str | os.PathLike) else source.proto.graph.name
    request = ", ".join(f"{name} {list(getattr(value, 'shape', ()))}" for name, value in feeds.items())
    text = sections.format_page(
        title, compilation.report, before, after, profile, f"{request}; {compilation.thread_count} threads"
    )
    with open_atomically(path) as file:
        file.write(text.encode(errors="replace"))
