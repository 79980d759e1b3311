"""Runs the program as a shell would, with the trial's start-up module on its path."""

import contextlib
import os
import signal
import subprocess
from collections.abc import Sequence
from pathlib import Path

from opweld_tools.trial.statistics import TRIAL_VARIABLE

_TERMINAL_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_FORWARDED_SIGNALS = (*_TERMINAL_SIGNALS, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def run_program(command: Sequence[str], directory: Path) -> int:
    """Returns the program's exit status, or the negated number of the signal that terminated it."""
    path = [str(Path(__file__).with_name("startup")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {TRIAL_VARIABLE: str(directory), "PYTHONPATH": os.pathsep.join(path)}
    program = subprocess.Popen(command, env=environment, close_fds=False)

    def handle_signal(signal_number: int, _frame: object) -> None:
        if signal_number not in _TERMINAL_SIGNALS or not _is_in_foreground():  # otherwise the terminal has sent it
            program.send_signal(signal_number)

    previous_handlers = {
        signal_number: signal.signal(signal_number, handle_signal) for signal_number in _FORWARDED_SIGNALS
    }
    try:
        return program.wait()
    finally:
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)


def _is_in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
