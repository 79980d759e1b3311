"""Formats a report. Identical entries are counted, not listed, so that a deep model fits on one screen."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Protocol

from opweld.errors import is_cpu_refusal
from opweld.ir.text import escape_control_characters
from opweld.rewrite.records import PassReport, Refusal
from opweld.session.step_report import StepReport

MAX_REASONS = 4  # per pass, unless `everything` is set


class Report(Protocol):
    nodes_before: int
    passes: list[PassReport]
    steps: list[StepReport]


def format_report(report: Report, *, timings: bool = False, everything: bool = False) -> str:
    """With `everything`, each rewrite, refusal and step gets a line of its own."""
    fallback_counts = Counter(
        "in Python" if step.kernel else "without a kernel" for step in report.steps if not step.native
    )
    summary = ", ".join(f"{count} {fallback}" for fallback, count in fallback_counts.items()) or "all native"
    lines = [f"{report.nodes_before} nodes became {len(report.steps)} steps, {summary}."]
    pass_lines = list[str]()
    for item in report.passes:
        declined = [refusal for refusal in item.declined if everything or not is_cpu_refusal(refusal.reason)]
        if item.applied or declined or timings or everything:
            pass_lines += _format_pass(replace(item, declined=declined), timings, everything)
    if timings:
        pass_lines.append(f"  all passes: {sum(item.seconds for item in report.passes) * 1e3:.1f} ms")
    if pass_lines:
        lines += ["", "Passes", *pass_lines]
    return "\n".join(map(escape_control_characters, [*lines, "", "Steps", *_format_steps(report, everything)]))


def _format_pass(item: PassReport, timings: bool, everything: bool) -> Iterator[str]:
    rules = Counter(rewrite.rule for rewrite in item.rewrites)
    detail = "" if rules.keys() <= {item.name} else f" ({', '.join(f'{rule} {n}' for rule, n in rules.most_common())})"
    seconds = f", {item.seconds * 1e3:.1f} ms" if timings else ""
    yield f"  {item.name} [{item.plugin}]: {item.applied} applied{detail}{seconds}"
    if everything:
        yield from (f"      {rewrite.rule} at {rewrite.op} {rewrite.node!r}" for rewrite in item.rewrites)
        yield from (f"      declined {refusal.op} {refusal.node!r}: {refusal.reason}" for refusal in item.declined)
        return
    groups: dict[tuple[str, str], list[Refusal]] = {}
    for refusal in item.declined:
        groups.setdefault((refusal.op, re.sub(r"\b\d+\b", "", refusal.reason)), []).append(refusal)
    ordered = sorted(groups.values(), key=len)  # rarest first, to show the layer that differs from the others
    for first, *others in ordered[:MAX_REASONS]:
        yield f"      declined {first.op} {first.node!r}{f' and {len(others)} more' if others else ''}: {first.reason}"
    if omitted_count := sum(map(len, ordered[MAX_REASONS:])):
        yield f"      declined {omitted_count} more for other reasons (see --all)"


def _format_steps(report: Report, everything: bool) -> Iterator[str]:
    kinds = Counter((step.label, step.runner, step.plugin) for step in report.steps)
    width = max((len(label) for label, _, _ in kinds), default=0)
    printed_kinds = set()
    for step in report.steps:
        kind = (step.label, step.runner, step.plugin)
        runner = f"{step.runner} [{step.plugin}]{'' if step.native else '  RUNS IN PYTHON'}"
        line = f"{step.label:{width}}  {runner if step.kernel else 'NO KERNEL'}"
        if everything:
            yield f"  {line}  {step.node!r}"
        elif kind in printed_kinds:
            continue
        else:
            yield f"  {kinds[kind]:4} {line}"
        printed_kinds.add(kind)
        for kernel, reason in step.declined.items():
            if everything or not (step.native or (step.kernel and is_cpu_refusal(reason))):
                yield f"         {kernel} declined: {reason}"
