"""ONNX Runtime's module-level functions."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from opweld.errors import get_logger

CPU_PROVIDER = "CPUExecutionProvider"

Providers = Sequence[str | tuple[str, Mapping[str, Any]]]

_LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL")


def get_available_providers() -> list[str]:
    return [CPU_PROVIDER]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def set_default_logger_severity(level: int) -> None:
    """Set the level of the logger "opweld": from 0, which logs everything, to 4."""
    get_logger().setLevel(_LOG_LEVELS[level])


def set_default_logger_verbosity(level: int) -> None:
    """Has no effect: opweld's logger has only a severity level."""


def disable_telemetry_events() -> None:
    """opweld has no telemetry."""


def _get_provider_names(providers: Providers | None) -> list[str]:
    entries = [providers] if isinstance(providers, str) else providers or ()
    return [item if isinstance(item, str) else item[0] for item in entries]


def check_providers(providers: Providers | None) -> None:
    """Like ONNX Runtime, fall back on the CPU, with a warning unless the caller has listed it."""
    names = _get_provider_names(providers)
    if names and CPU_PROVIDER not in names:
        warnings.warn(f"opweld runs on the CPU, and not on {', '.join(names)}", stacklevel=3)
