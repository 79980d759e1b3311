"""The settings and statistics that a trial's processes share in a temporary directory. They hold no request data."""

import contextlib
import json
import os
import pickle
import secrets
import threading
from dataclasses import dataclass, field
from pathlib import Path

from opweld import SessionOptions
from opweld_tools import DEFAULT_TOP_K
from opweld_tools.accuracy import DEFAULT_PRECISION, Accuracy, merge_accuracies

TRIAL_VARIABLE = "OPWELD_TRIAL"  # holds the directory's path
SKIP_PADDING_ENGINE = "opweld with skip_padding"  # timed like a third engine
DEFAULT_PRECISION_ENGINE = f"opweld in {DEFAULT_PRECISION}"


@dataclass
class Settings:
    options: SessionOptions
    switch: bool  # the program gets opweld's outputs
    saves_requests: bool = False
    top_k: int = DEFAULT_TOP_K

    def save_to(self, directory: Path) -> None:
        (directory / "settings").write_bytes(pickle.dumps(self))

    @staticmethod
    def load_from(directory: Path) -> Settings:
        settings: Settings = pickle.loads((directory / "settings").read_bytes())
        return settings


@dataclass
class ModelStatistics:
    """The requests to one model."""

    model: str
    refusal: str = ""  # why ONNX Runtime keeps it
    is_random: bool = False
    request_count: int = 0
    seconds: dict[str, float] = field(default_factory=dict)  # by engine, without warm-up requests
    warmup_count: int = 0  # each session's first request, and those for which opweld compiled a variant
    warmup_seconds: dict[str, float] = field(default_factory=dict)
    max_difference: float = 0.0
    mismatch_count: int = 0  # requests whose outputs differ by more than the requested precision explains
    accuracy: dict[str, Accuracy] = field(default_factory=dict)  # by output, with a precision or skip_padding
    failure_count: int = 0  # requests that only opweld failed on
    error_class: str = ""  # no message, which might contain request data
    saved_request: str = ""  # the path of the saved request with the largest difference
    saved_model: str = ""
    saved_difference: float = 0.0

    def merge_from(self, other: ModelStatistics) -> None:
        self.request_count += other.request_count
        self.warmup_count += other.warmup_count
        for totals, addends in (self.seconds, other.seconds), (self.warmup_seconds, other.warmup_seconds):
            for engine, seconds in addends.items():
                totals[engine] = totals.get(engine, 0) + seconds
        if other.saved_difference > self.saved_difference:
            self.saved_request, self.saved_model = other.saved_request, other.saved_model
            self.saved_difference = other.saved_difference
        self.max_difference = max(self.max_difference, other.max_difference)
        self.mismatch_count += other.mismatch_count
        merge_accuracies(self.accuracy, other.accuracy)
        self.failure_count += other.failure_count
        self.error_class = self.error_class or other.error_class
        self.is_random |= other.is_random


class StatisticsWriter:
    """Writes the totals after every request, since pools kill their workers without running exit handlers."""

    def __init__(self, directory: Path, initial: ModelStatistics) -> None:
        self._directory, self._initial = directory, initial
        self._by_process: dict[int, tuple[threading.Lock, ModelStatistics, str]] = {}  # a fork counts from zero
        self.add_request(initial)

    def add_request(self, request: ModelStatistics) -> None:
        lock, total, path = self._by_process.get(os.getpid()) or self._create_process_state()
        with lock, contextlib.suppress(OSError):  # a daemon may outlive the trial and its directory
            total.merge_from(request)
            file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
            try:
                os.write(file, json.dumps(total, default=vars).encode() + b"\n")  # over the previous record
            finally:
                os.close(file)

    def _create_process_state(self) -> tuple[threading.Lock, ModelStatistics, str]:
        total, path = (
            ModelStatistics(self._initial.model, self._initial.refusal),
            self._directory / f"{secrets.token_hex(8)}.statistics",
        )
        total.merge_from(self._initial)
        return self._by_process.setdefault(os.getpid(), (threading.Lock(), total, str(path)))


def read_statistics(directory: Path) -> list[ModelStatistics]:
    """Returns the totals of each model, over all sessions and processes."""
    totals: dict[tuple[str, str], ModelStatistics] = {}
    for path in directory.glob("*.statistics"):
        if line := path.read_bytes().partition(b"\n")[0]:
            record = json.loads(line)
            accuracy = {name: Accuracy(**fields) for name, fields in record.pop("accuracy").items()}
            part = ModelStatistics(**record, accuracy=accuracy)
            totals.setdefault((part.model, part.refusal), ModelStatistics(part.model, part.refusal)).merge_from(part)
    return sorted(totals.values(), key=lambda total: (-max(total.seconds.values(), default=0), total.model))


def read_startup_errors(directory: Path) -> list[str]:
    return sorted({os.fsdecode(path.read_bytes()) for path in directory.glob("*.error")})


def read_c_api_libraries(directory: Path) -> list[str]:
    """Returns the paths of the shared libraries of ONNX Runtime's C API that the program loaded."""
    return sorted({os.fsdecode(line) for path in directory.glob("*.c-api") for line in path.read_bytes().splitlines()})
