"""The profile of a session whose options enable profiling."""

import json
import os
import secrets
import time
import weakref

from opweld.formats.atomic import open_atomically
from opweld.session.trace import Trace


class Recorder:
    def __init__(self, prefix: str) -> None:
        self.trace = Trace()
        self._prefix = os.fspath(prefix)

    def record_load(self) -> None:
        self.trace.add_span("session_initialization", self.trace.start, time.perf_counter() - self.trace.start)
        # As in ONNX Runtime, the profile is written on garbage collection unless end_profiling is called.
        self._finalizer = weakref.finalize(self, _write_trace, self.trace, self._prefix)

    def write_trace(self) -> str:
        path = _write_trace(self.trace, self._prefix)
        self._finalizer.detach()
        return path


def _write_trace(trace: Trace, prefix: str) -> str:
    path = f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{secrets.token_hex(3)}.json"
    with open_atomically(path) as file:
        file.write(json.dumps(trace.get_events()).encode())
    return path
