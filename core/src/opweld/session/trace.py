"""Chrome's trace format, with the names that ONNX Runtime's profiles use."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

from opweld.session.timed import StepName

MAX_EVENTS = 1_000_000

logger = logging.getLogger("opweld")


class Trace:
    """Times are those of `time.perf_counter`."""

    def __init__(self) -> None:
        self.start = time.perf_counter()
        self.start_ns = time.time_ns()
        self._spans: list[tuple[str, int, float, float, Sequence[StepName], Sequence[float]]] = []
        self._event_count = 0

    def add_span(
        self, name: str, start: float, duration: float, steps: Sequence[StepName] = (), seconds: Sequence[float] = ()
    ) -> None:
        if self._event_count < MAX_EVENTS:
            self._event_count += 1 + len(steps)
            self._spans.append((name, threading.get_native_id(), start - self.start, duration, steps, seconds))
            if self._event_count >= MAX_EVENTS:
                logger.warning("the profile holds %d events, and later runs are left out", self._event_count)

    def add_run(self, start: float, duration: float, steps: Sequence[StepName], seconds: Sequence[float]) -> None:
        self.add_span("model_run", start, duration, steps, seconds)

    def get_events(self) -> list[dict[str, Any]]:
        events = []
        for name, thread, start, duration, steps, seconds in self._spans:
            events.append(_make_event("Session", name, thread, start, duration, {}))
            step_start = start
            for step, step_seconds in zip(steps, seconds, strict=True):
                args = {"op_name": step.op, "provider": "CPUExecutionProvider"}
                args |= {"kernel": step.kernel, "plugin": step.plugin, "variant": step.variant}
                events.append(_make_event("Node", f"{step.node}_kernel_time", thread, step_start, step_seconds, args))
                step_start += step_seconds
        return events


def _make_event(category: str, name: str, thread: int, start: float, duration: float, args: object) -> dict[str, Any]:
    # Rounding the two ends, not the length, keeps neighbours from overlapping.
    begin, end = round(start * 1e9), round((start + duration) * 1e9)
    location = {"pid": os.getpid(), "tid": thread, "ts": begin / 1e3, "dur": (end - begin) / 1e3}
    return {"cat": category, "name": name, "ph": "X", **location, "args": args}


def create_chrome_trace(steps: Sequence[Sequence[str]], seconds: Sequence[float]) -> list[dict[str, Any]]:
    """Returns the events of one run. Each step is its node, operator, kernel, plugin and variant."""
    trace = Trace()
    trace.add_run(trace.start, sum(seconds), [*map(StepName._make, steps)], seconds)
    return trace.get_events()
