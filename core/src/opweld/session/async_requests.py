"""The threads behind `run_async`. All sessions share them and one queue."""

import collections
import contextlib
import logging
import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from opweld.session.resources import count_available_cores

MIN_THREAD_COUNT = 2  # so that a callback may wait for another request
BATCHED_REQUESTS_PER_CORE = 8  # a request needs a thread to join a batch


class _Job(NamedTuple):
    run: Callable[[], None]
    is_batchable: Callable[[], bool]


class _JobQueue:
    """A thread exits when the queue is empty. Unlike ThreadPoolExecutor, this accepts jobs during shutdown."""

    def __init__(self) -> None:
        self._reset_state()
        os.register_at_fork(after_in_child=self._reset_state)  # a child inherits neither the threads nor the jobs

    def _reset_state(self) -> None:
        self._lock = threading.Lock()
        self._jobs: collections.deque[_Job] = collections.deque()
        self._thread_count = self._core_count = 0

    def submit_job(self, job: _Job) -> None:
        with self._lock:
            self._core_count = self._core_count or max(count_available_cores(), MIN_THREAD_COUNT)
            if self._thread_count < self._get_thread_limit(job):
                self._start_thread()
            self._jobs.append(job)

    def _get_thread_limit(self, job: _Job) -> int:
        return self._core_count * (BATCHED_REQUESTS_PER_CORE if job.is_batchable() else 1)

    def _start_thread(self) -> None:
        threading.Thread(target=self._run_jobs, name="opweld-run-async", daemon=False).start()
        self._thread_count += 1

    def _run_jobs(self) -> None:
        while job := self._pop_job():
            try:
                job.run()
            except BaseException:  # the jobs behind it must still run
                logging.getLogger("opweld").exception("the callback of run_async failed")

    def _pop_job(self) -> _Job | None:
        """Also adjusts the thread count, since only a finished request shows whether its session is batching."""
        with self._lock:
            if not self._jobs or self._thread_count > self._get_thread_limit(self._jobs[0]):
                self._thread_count -= 1
                return None
            job = self._jobs.popleft()
            if self._jobs and self._thread_count < self._get_thread_limit(self._jobs[0]):
                with contextlib.suppress(RuntimeError):  # the system refuses a thread, and this one continues
                    self._start_thread()
            return job


_queue = _JobQueue()


def submit_request(
    run_request: Callable[[], list[object]],
    callback: Callable[..., object],
    user_data: object,
    is_batchable: Callable[[], bool],
) -> None:
    """Queue `run_request`, and then call `callback(outputs, user_data, error)`."""

    def run_job() -> None:
        try:
            outputs, message = run_request(), ""
        except Exception as error:  # the caller waits for the callback even after a failure
            outputs, message = [], str(error) or repr(error)
        callback(outputs, user_data, message)

    _queue.submit_job(_Job(run_job, is_batchable))
