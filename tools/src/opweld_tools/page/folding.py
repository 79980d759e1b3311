"""Finds the ranges of a sequence that repeat consecutively, as a model's layers do."""

import heapq
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

MAX_PERIOD = 600
MIN_SAVED_ROWS = 4


class Repeat(NamedTuple):
    start: int
    period: int
    repeat_count: int

    @property
    def end(self) -> int:
        return self.start + self.period * self.repeat_count

    @property
    def saved_rows(self) -> int:
        return self.period * (self.repeat_count - 1)


def find_repeats(items: Sequence[Hashable]) -> list[Repeat]:
    """Returns non-overlapping repeats in order, chosen greedily by `saved_rows`."""
    item_codes: dict[Hashable, int] = {}
    codes = np.array([item_codes.setdefault(item, len(item_codes)) for item in items])
    queue: list[tuple[int, int, int, int]] = []

    def push_candidate(start: int, end: int, period: int) -> None:
        saved_rows = Repeat(start, period, (end - start) // period).saved_rows
        if saved_rows >= MIN_SAVED_ROWS:
            heapq.heappush(queue, (-saved_rows, period, start, end))

    for period in range(1, min(MAX_PERIOD, len(codes) // 2) + 1):
        runs = _find_true_runs(codes[period:] == codes[:-period])
        for start, end in runs[runs[:, 1] - runs[:, 0] >= period].tolist():
            push_candidate(start, end + period, period)
    is_unassigned, chosen = np.ones(len(codes), bool), []
    while queue:
        _, period, start, end = heapq.heappop(queue)
        if is_unassigned[start:end].all():
            chosen.append(Repeat(start, period, (end - start) // period))
            is_unassigned[start : chosen[-1].end] = False
        else:
            for first, last in _find_true_runs(is_unassigned[start:end]).tolist():
                push_candidate(start + first, start + last, period)
    return sorted(chosen)


def _find_true_runs(flags: np.ndarray) -> np.ndarray:
    """Returns the start and end index of each run of true flags."""
    return np.flatnonzero(np.diff(flags, prepend=False, append=False)).reshape(-1, 2)
