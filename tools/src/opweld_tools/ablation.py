"""Times a model with and without one plugin."""

import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from opweld import InferenceSession, OptionError, OpweldError, SessionOptions
from opweld.tooling import ModelLike, compare_outputs, format_unknown_name, list_plugins, use_default_seed

CONFIDENCE = 0.99
MIN_ROUNDS, MAX_ROUNDS = 8, 1000  # fewer than 8 rounds have no interval at CONFIDENCE
MIN_EFFECT = 1.03  # identical sessions differ by a percent or two, through the addresses of their buffers
SAMPLE_SECONDS, MAX_SAMPLE_RUNS = 0.01, 100

type Clock = Callable[[], float]


@dataclass(frozen=True)
class Timing:
    """`speedup` is the median of the rounds' ratios, and `speedup_low` to `speedup_high` its confidence interval."""

    with_ms: float
    without_ms: float
    speedup: float
    speedup_low: float
    speedup_high: float
    rounds: int


@dataclass(frozen=True)
class Ablation:
    rewrites: int  # by the plugin's passes
    kernel_steps: int  # the steps that run on its kernels
    timing: Timing
    max_difference: float | None  # None if types, shapes or NaNs differ

    @property
    def result(self) -> str:
        if not self.rewrites and not self.kernel_steps:
            return "unused"
        if self.timing.speedup_high < 1 / MIN_EFFECT:
            return "slower"
        return "faster" if self.timing.speedup_low > MIN_EFFECT else "inconclusive"


def check_plugin(plugin: str, options: SessionOptions) -> None:
    """Raises OptionError unless `plugin` is installed and `options` enable it."""
    listings = {item.name: item for item in list_plugins(options)}
    if plugin not in listings:
        raise OptionError(format_unknown_name("plugin", plugin, listings))
    if (listing := listings[plugin]).state != "on":
        raise OptionError(
            f"the plugin {plugin!r} is {listing.state}; expected it to be on: "
            f"{listing.problem or 'check --pass-set and --disable'}"
        )


def ablate_plugin(
    plugin: str,
    model: ModelLike,
    feeds: Mapping[str, Any],
    options: SessionOptions,
    seconds: float,
    rounds: int | None = None,
    clock: Clock = time.perf_counter,
) -> Ablation:
    """Times `rounds` rounds, or as many as take `seconds`."""
    baseline_options = dataclasses.replace(options, disabled_passes=[*options.disabled_passes, plugin])
    with use_default_seed(0):  # random operators must draw the same numbers in both sessions
        session = InferenceSession(model, options)
        actual = session.run(None, feeds)
        try:
            baseline = InferenceSession(model, baseline_options)
            expected = baseline.run(None, feeds)
        except OpweldError as error:
            raise type(error)(f"without the plugin {plugin!r}: {error}") from error
    pairs = zip(actual, expected, strict=True)
    max_difference = max((compare_outputs(*pair).max_error for pair in pairs), default=0.0)
    report = session.explain()
    return Ablation(
        sum(item.applied for item in report.passes if item.plugin == plugin),
        sum(step.plugin == plugin for step in report.steps),
        compare_latencies(lambda: session.run(None, feeds), lambda: baseline.run(None, feeds), seconds, rounds, clock),
        max_difference if math.isfinite(max_difference) else None,
    )


def compare_latencies(
    run_with: Callable[[], object], run_without: Callable[[], object], seconds: float, rounds: int | None, clock: Clock
) -> Timing:
    """Each round times both functions, in alternating order, so that drift in the machine's speed cancels."""

    def measure_latency(run: Callable[[], object], run_count: int) -> float:
        timestamps = [clock()]
        for _ in range(run_count):
            run()
            timestamps.append(clock())
        return statistics.median(end - start for start, end in itertools.pairwise(timestamps))

    warmup_seconds = max(measure_latency(run, 1) for run in (run_with, run_without))
    run_count = min(math.ceil(SAMPLE_SECONDS / warmup_seconds), MAX_SAMPLE_RUNS)
    with_seconds, without_seconds = list[float](), list[float]()
    sides, deadline = [(run_with, with_seconds), (run_without, without_seconds)], clock() + seconds
    for index in range(max(rounds or MAX_ROUNDS, MIN_ROUNDS)):
        if rounds is None and index >= MIN_ROUNDS and clock() >= deadline:
            break
        for run, samples in sides:
            samples.append(measure_latency(run, run_count))
        sides.reverse()
    ratios = [without / with_ for with_, without in zip(with_seconds, without_seconds, strict=True)]
    return Timing(
        statistics.median(with_seconds) * 1e3,
        statistics.median(without_seconds) * 1e3,
        statistics.median(ratios),
        *compute_median_interval(ratios),
        rounds=len(ratios),
    )


def compute_median_interval(samples: Sequence[float]) -> tuple[float, float]:
    """Returns the sign test's interval, which assumes no distribution and so tolerates outliers."""
    ordered, count = sorted(samples), len(samples)
    tail_probabilities = itertools.accumulate(math.comb(count, index) / 2**count for index in range(count))
    index = max(sum(probability <= (1 - CONFIDENCE) / 2 for probability in tail_probabilities) - 1, 0)
    return ordered[index], ordered[-1 - index]
