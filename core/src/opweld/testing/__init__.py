"""Tests for fusions, in one call each: ONNX text in; what fused, and the numbers, checked."""

from collections.abc import Collection, Mapping, Sequence
from typing import Unpack

import onnx

from opweld.session.report import Report
from opweld.session.step_report import StepReport
from opweld.testing.cases import Case, parse
from opweld.testing.checks import Oracle, Runner, Settings, check_fusion
from opweld.testing.near_misses import near_misses

__all__ = [
    "Case", "Oracle", "Runner", "Settings", "assert_declines", "assert_equivalent", "assert_fuses", "near_misses",
    "parse",
]  # fmt: skip

_HINT = "If another pass took or changed the pattern, name it in your pass's `before`, or use an earlier stage."


def assert_fuses(
    text: str | onnx.ModelProto,
    ops: Sequence[str] | Mapping[str, int],
    kernels: Collection[str] = (),
    **settings: Unpack[Settings],
) -> Report:
    """Assert that a graph becomes `ops`, runs on `kernels`, and gives the unfused graph's outputs.

    `ops` lists all steps in order, or maps some operators to their counts. "FC" is any FC, and "FC + relu" one
    with exactly those post-ops. Each of `kernels` must run a step. The `definition` and `rows` of the fused
    operators are checked too, and an output that would hide a fault, such as all zeros, is called inconclusive.

    plugins: what to use besides the pass set `none`, instead of all that is installed: names of installed
        plugins or passes, and modules, passes, kernels or operators that need not be installed.
    options: the `SessionOptions`.
    opset, values, sizes, seed: see `parse`.
    oracle: `oracle(model_bytes, feeds)` gives the right outputs, instead of the unfused graph.
    tolerance: the largest error, as a share of an output's largest expected magnitude. 1e-4 for float32.
    near_misses: False skips the check that slightly different graphs stay right too.
    """
    __tracebackhide__ = True
    if isinstance(ops, str) or isinstance(kernels, str):
        raise TypeError("`ops` and `kernels` are lists of names")

    def check_report(report: Report) -> None:
        __tracebackhide__ = True
        if isinstance(ops, Mapping):
            is_match = all(sum(_matches_step(step, op) for step in report.steps) == count for op, count in ops.items())
        else:
            is_match = len(ops) == len(report.steps) and all(map(_matches_step, report.steps, ops, strict=True))
        if not is_match:
            raise AssertionError(f"expected {ops}, got {[step.label for step in report.steps]}\n\n{report}\n\n{_HINT}")
        if missing := set(kernels) - {step.kernel for step in report.steps}:
            raise AssertionError(f"no step runs on {sorted(missing)}\n\n{report}")

    return check_fusion(text, settings, check_report)


def assert_declines(
    text: str | onnx.ModelProto, reason: str, by: str | None = None, **settings: Unpack[Settings]
) -> Report:
    """Assert that a pass or kernel, or the one named `by`, declines for a reason that contains `reason`.

    The outputs must be right all the same. Takes the settings of `assert_fuses`; `near_misses` is off by default.
    """
    __tracebackhide__ = True

    def check_report(report: Report) -> None:
        __tracebackhide__ = True
        refusals = [(item.name, refusal.reason) for item in report.passes for refusal in item.declined]
        refusals += [pair for step in report.steps for pair in step.declined.items()]
        if not any(reason in message and by in (None, name) for name, message in refusals):
            raise AssertionError(f"expected {by or 'something'} to decline with {reason!r}, got {refusals}\n\n{report}")

    settings.setdefault("near_misses", False)
    return check_fusion(text, settings, check_report)


def assert_equivalent(text: str | onnx.ModelProto, **settings: Unpack[Settings]) -> Report:
    """Assert only that the outputs are right. Takes the settings of `assert_fuses`; `near_misses` is off by default."""
    __tracebackhide__ = True
    settings.setdefault("near_misses", False)
    return check_fusion(text, settings, lambda _: None)


def _matches_step(step: StepReport, op: str) -> bool:
    return op in (step.op, step.label)
