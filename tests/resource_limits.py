"""Runs code under memory and CPU time limits, or in a subprocess."""

import contextlib
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

from opweld.session import resources
from opweld_native import _native

SANITIZED = "libasan" in os.environ.get("LD_PRELOAD", "")
SPARE_BYTES = 2**31
TENSOR_BYTES = 2**29
CPU_SECONDS = 20


def read_status_bytes(field):
    """Returns a size from /proc/self/status, such as VmRSS, in bytes."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


@contextlib.contextmanager
def limit_resources():
    """Allocations over the memory limit fail. Exceeding the CPU time limit terminates the process."""
    old_limits = resource.getrlimit(resource.RLIMIT_DATA)
    if not SANITIZED:  # tox.ini caps the sanitizer's allocations
        resource.setrlimit(resource.RLIMIT_DATA, (read_status_bytes("VmData") + SPARE_BYTES, old_limits[1]))
    _native.set_memory_limit(TENSOR_BYTES)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        with mock.patch.object(resources, "get_memory_limit", lambda: TENSOR_BYTES):  # each new session reads it
            yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        _native.set_memory_limit(resources.get_memory_limit())
        resource.setrlimit(resource.RLIMIT_DATA, old_limits)


def run_python(*arguments):
    """Runs Python with `arguments` and this directory on its path, and returns its standard output."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}
    environment.pop("OMP_WAIT_POLICY", None)  # tox sets it, and users do not
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
