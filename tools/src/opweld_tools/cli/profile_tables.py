"""A profile as tables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from opweld_tools.cli.terminal import print_table

if TYPE_CHECKING:
    from opweld_tools.profiling import Profile, StepTime

MAX_ROWS = 12
METRIC_HEADINGS = ["steps", "ms", "share", "GFLOP/s"]


def print_profile(profile: Profile, every_step: bool) -> None:
    def format_metrics(steps: Sequence[StepTime]) -> list[str]:
        seconds, gflops = (sum(step.seconds for step in steps), steps[0].gflops if len(steps) == 1 else None)
        fraction = seconds / (profile.seconds or 1)
        return [
            str(sum(step.count for step in steps)),
            f"{seconds * 1e3:.3f}",
            f"{fraction:.1%}",
            f"{gflops:.0f}" if gflops else "",
        ]

    def print_steps(columns: Sequence[str], steps: Sequence[StepTime], limit: int) -> None:
        rows = [
            [*(getattr(step, "runner" if name == "kernel" else name) for name in columns), *format_metrics([step])]
            for step in steps[:limit]
        ]
        if remaining := steps[limit:]:
            rows.append([f"({len(remaining)} more)", *[""] * (len(columns) - 1), *format_metrics(remaining)])
        print()
        print_table([*columns, *METRIC_HEADINGS], rows, len(columns))

    step_count = len(profile.leaves)
    print(f"{step_count} steps take {profile.seconds * 1e3:.3f} ms (each step's median over {profile.runs} runs).")
    print_steps(["op", "kernel", "plugin"], profile.by_kernel(), step_count if every_step else MAX_ROWS)
    if every_step:
        steps = list(_indent_steps(profile.steps))
        print_steps(["node", "op", "kernel", "shapes"], steps, len(steps))
    else:
        print_steps(["op", "kernel", "shapes"], profile.by_shape(), MAX_ROWS)


def _indent_steps(steps: Sequence[StepTime], depth: int = 0) -> Iterator[StepTime]:
    for step in steps:
        yield replace(step, node="  " * depth + step.node, op="  " * depth + step.op)
        yield from _indent_steps(step.children, depth + 1)
