"""Measures the time of each step of a request."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from opweld import Graph, Pass, SessionOptions
from opweld.tooling import Compilation, ModelLike
from opweld_tools.profiling.results import Profile, StepTime
from opweld_tools.profiling.steps import create_step_times

__all__ = ["Profile", "StepTime", "profile", "profile_compilation"]

MAX_RUNS = 1000
MIN_UNWARMED_SECONDS = 5.0


def profile(
    model: ModelLike,
    input_feed: Mapping[str, Any],
    options: SessionOptions | None = None,
    seconds: float = 1.0,
    runs: int | None = None,
) -> Profile:
    """Repeat one request `runs` times, or else for about `seconds`, and take each step's median time."""
    return profile_compilation(Compilation(model, options, input_feed), seconds, runs)


def profile_compilation(
    compilation: Compilation,
    seconds: float,
    runs: int | None = None,
    after_pass: Callable[[Pass, Graph], None] | None = None,
) -> Profile:
    """Finishes `compilation`, and profiles the program on its feeds."""
    compilation.run_passes(after_pass)
    program = compilation.build_program()
    inputs = [compilation.feeds[name] for name in program.input_names]
    start = time.perf_counter()
    measurements = [program.run_profiled(inputs)]
    # The first run fills caches, and is discarded unless it is so long that this hardly matters.
    if runs or time.perf_counter() - start < max(seconds, MIN_UNWARMED_SECONDS):
        deadline = time.perf_counter() + seconds
        measurements = [program.run_profiled(inputs)]
        while len(measurements) < (runs or MAX_RUNS) and (runs or time.perf_counter() < deadline):
            measurements.append(program.run_profiled(inputs))
    steps = create_step_times(compilation, compilation.schedule, measurements)
    return Profile(steps, len(measurements), [step["output_shapes"] for step in measurements[0]["steps"]])
