"""`--save-request`: keeps the request with the largest difference, and the model if that has no file."""

import contextlib
import secrets
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from opweld import OpweldError
from opweld.tooling import open_atomically
from opweld_tools.cli.outputs import save_outputs
from opweld_tools.trial.statistics import ModelStatistics


class RequestSaver:
    """Writes one session's candidates to the trial's temporary directory."""

    def __init__(self, directory: Path, model: str | bytes) -> None:
        self._directory, self._model = directory, model
        self._lock = threading.Lock()
        self._max_difference = 0.0

    def save_if_largest(self, statistics: ModelStatistics, feeds: Mapping[str, Any]) -> None:
        """Sets the `saved_` fields of `statistics`, which describes one request."""
        # The program must run as it would without the trial, even if an input is no tensor or the disk is full.
        with self._lock, contextlib.suppress(OpweldError, OSError, ValueError, TypeError):
            if statistics.max_difference <= self._max_difference:
                return
            if isinstance(self._model, bytes):
                model_path = self._create_path(".onnx")
                model_path.write_bytes(self._model)
                self._model = str(model_path)
            path = self._create_path(".npz")
            save_outputs(path, {name: np.asarray(value) for name, value in feeds.items() if value is not None})
            self._max_difference = statistics.saved_difference = statistics.max_difference
            statistics.saved_request, statistics.saved_model = str(path), self._model

    def _create_path(self, suffix: str) -> Path:
        return self._directory / f"{secrets.token_hex(8)}{suffix}"


def export_request(statistics: ModelStatistics, trial_directory: Path, path: Path) -> Path:
    """Copies the request to `path`, and a model without a file beside it. Returns the model's path."""
    model_path = Path(statistics.saved_model)
    copies = {Path(statistics.saved_request): path}
    if model_path.parent == trial_directory:
        copies[model_path] = path.with_name(f"{path.name}.onnx")
    for source, target in copies.items():
        with source.open("rb") as source_file, open_atomically(target) as target_file:
            shutil.copyfileobj(source_file, target_file)
    return copies.get(model_path, model_path)
