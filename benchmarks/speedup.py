"""The speed-up statistic that the benchmarks share."""

from collections.abc import Iterable
from statistics import median


def compute_median_speedup(times: Iterable[float], baseline_times: Iterable[float]) -> float:
    """Returns the median of the paired ratios, which cancels drift in CPU speed between rounds."""
    return median(baseline / time for time, baseline in zip(times, baseline_times, strict=True))
