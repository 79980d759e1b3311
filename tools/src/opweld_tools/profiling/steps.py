"""Combines the executor's measurements of several runs with the schedule, down to bodies and parts."""

import copy
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from opweld import Decline, ModelError, Node, Schedule, Step, Value
from opweld.tooling import Compilation, StepName
from opweld_tools.profiling.flops import count_flops, expand_definition, format_shapes
from opweld_tools.profiling.results import StepTime

type Measurement = dict[str, Any]  # of a plan or a step, with the fields of runtime/profiler.h


def create_step_times(compilation: Compilation, schedule: Schedule, runs: Sequence[Measurement]) -> list[StepTime]:
    """Times are medians over `runs`. Shapes are those of the first run."""
    times = []
    first_run = runs[0]
    run_count = first_run["run_count"] if first_run["has_constant_shapes"] else None
    step_samples = zip(*(run["steps"] for run in runs), strict=True)
    for step, node, samples in zip(schedule.steps, _iter_shaped_nodes(schedule, first_run), step_samples, strict=True):
        seconds = statistics.median(sample["seconds"] for sample in samples)
        if samples[0]["bodies"]:
            children = _create_body_times(compilation, step, samples)
            flop_counts = [child.flops for child in children if child.flops is not None]
            flops = sum(flop_counts) if len(flop_counts) == len(children) else None
        else:
            children = _create_part_times(compilation, step, node, samples, run_count)
            flops = 2 * samples[0]["multiply_adds"] or count_flops(compilation.builder, node, run_count)
        # The children's medians need not add up to their parent's, and the times of parts are relative.
        child_seconds = sum(child.seconds for child in children)
        if child_seconds > (seconds if step.bodies else 0):
            children = [child.scale_time(seconds / child_seconds) for child in children]
        name = StepName.from_step(step)
        times.append(StepTime(*name[:4], seconds, format_shapes(node), flops, 1, name.variant, tuple(children)))
    return times


def _iter_shaped_nodes(schedule: Schedule, run: Measurement) -> Iterator[Node]:
    """Yields a copy of each step's node, whose values have their actual shapes."""

    def create_value(value: Value, shape: Sequence[int] | None) -> Value:
        return Value("", value.dtype, None if value.dtype is None or shape is None else tuple(shape))

    pairs = zip(schedule.inputs, run["input_shapes"], strict=True)
    actual = {value: create_value(value, shape) for value, shape in pairs if shape and value.constant is None}
    for step, measurement in zip(schedule.steps, run["steps"], strict=True):
        node = copy.copy(step.node)
        node.inputs = tuple(value and actual.get(value, value) for value in node.inputs)
        # A kernel may return optional outputs that the node omits, or omit trailing ones that nothing consumes.
        shapes = iter(measurement["output_shapes"])
        node.outputs = tuple(create_value(value, next(shapes, None)) for value in node.outputs)
        actual.update(zip(step.node.outputs, node.outputs, strict=True))
        yield node


def _create_body_times(compilation: Compilation, step: Step, samples: Sequence[Measurement]) -> list[StepTime]:
    """Lists the bodies that ran in the first sample."""
    times = []
    for attribute in samples[0]["bodies"]:
        if attribute in step.node.attrs and (schedule := step.bodies.get(step.node.attrs[attribute])):
            runs = [sample["bodies"][attribute] for sample in samples if attribute in sample["bodies"]]
            times += create_step_times(compilation, schedule, runs)
    return times


def _create_part_times(
    compilation: Compilation, step: Step, node: Node, samples: Sequence[Measurement], run_count: int | None
) -> list[StepTime]:
    """The parts that a kernel times are the first nodes of its operator's definition."""
    part_seconds = [*map(statistics.median, zip(*(sample["part_seconds"] for sample in samples), strict=False))]
    try:
        parts = expand_definition(compilation.builder, node) if part_seconds else []
    except Decline, ModelError:
        return []
    if len(parts) < len(part_seconds):
        return []
    times = []
    for part, seconds in zip(parts, part_seconds, strict=False):
        report, flops = compilation.describe_node(part), count_flops(compilation.builder, part, run_count)
        time = StepTime(part.name, report.label, report.kernel, report.plugin, seconds, format_shapes(part), flops)
        times.append(time if report.native else replace(time, kernel=step.kernel, plugin=step.plugin))
    return times
