"""Times concurrent requests. They overlap only with requests on the same engine, and share the elapsed time."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

_is_in_request = ContextVar("is_in_request", default=False)


@dataclass(eq=False)
class _Phase:
    engine: str
    request_count: int = 0
    seconds_per_request: float = 0.0  # the integral of 1 / request_count while the phase runs


@dataclass
class Timer:
    seconds: float = 0.0


class PhaseScheduler:
    """A lock that the requests of one engine hold together. The engines take turns in a fixed cycle.

    That is the order in which a request visits them, so concurrent callers stay together, as batching requires.
    The times of a phase's requests sum to its duration, so a request that waits for a core, or for its batch,
    is not counted twice.
    """

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self.reset_state()

    def reset_state(self) -> None:
        """A forked child has none of its parent's requests."""
        self._condition = threading.Condition()
        self._phases: list[_Phase] = []  # the first one is running
        self._cycle: list[str] = []
        self._timestamp = 0.0

    @contextlib.contextmanager
    def time_request(self, engine: str) -> Iterator[Timer]:
        """Waits for a phase of `engine`. The timer has its value once the block ends."""
        timer = Timer()
        if _is_in_request.get():  # a custom operator runs a session, and must not wait for its own caller
            start = self._clock()
            yield timer
            timer.seconds = self._clock() - start
            return
        with self._condition:
            phase = self._join_phase(engine)
            start = phase.seconds_per_request
        try:
            with self._condition:
                self._condition.wait_for(lambda: self._phases[0] is phase)
            with _is_in_request.set(True):
                yield timer
        finally:
            with self._condition:
                self._leave_phase(phase)
                timer.seconds = phase.seconds_per_request - start

    def _join_phase(self, engine: str) -> _Phase:
        self._advance_clock()
        if engine not in self._cycle:
            self._cycle.append(engine)
        # The running phase admits no request once another phase waits, which would otherwise starve.
        phase = next((item for item in self._phases[1:] or self._phases if item.engine == engine), None)
        if phase is None:
            self._phases.append(phase := _Phase(engine))
        phase.request_count += 1
        return phase

    def _leave_phase(self, phase: _Phase) -> None:
        self._advance_clock()
        phase.request_count -= 1
        if not phase.request_count:
            if phase is self._phases[0]:
                next_index = self._cycle.index(phase.engine) + 1
                self._phases.sort(key=lambda item: (self._cycle.index(item.engine) - next_index) % len(self._cycle))
            self._phases.remove(phase)
            self._condition.notify_all()

    def _advance_clock(self) -> None:
        previous, self._timestamp = self._timestamp, self._clock()
        for phase in self._phases[:1]:
            phase.seconds_per_request += (self._timestamp - previous) / phase.request_count
