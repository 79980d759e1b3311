"""Every error that opweld raises, and the refusal that rules and kernels use."""

import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import logging

MAX_EDIT_DISTANCE = 3
MIN_PREFIX_LENGTH = 7
CPU_REFUSAL_PREFIX = "requires a CPU with "


class OpweldError(Exception):
    """The base of all of opweld's errors."""


class ModelError(OpweldError):
    """The model cannot be read, or is not valid."""


class UnsupportedError(ModelError):
    """No installed kernel can run one of the model's nodes."""


class InputError(OpweldError):
    """A request does not match the model's inputs or outputs."""


class OptionError(OpweldError):
    """An option or a pass set is invalid."""


class RunError(OpweldError):
    """A step failed while the model ran."""


class PluginError(OpweldError):
    """A plugin failed, or violated its contract."""

    @classmethod
    def from_plugin(cls, plugin: str, problem: str) -> PluginError:
        return cls(
            f"plugin {plugin!r}: {problem}. To run without it, pass --disable {plugin} "
            f"or set options.disabled_passes = [{plugin!r}] or the environment variable OPWELD_DISABLE={plugin}"
        )


class SlowModelWarning(UserWarning):
    """Compute-intensive steps of a model have no native kernel."""


class Decline(Exception):  # noqa: N818
    """Raised by a rule or a kernel that does not accept a node. `explain` shows the reason."""


def require(condition: object, reason: str) -> None:
    """Decline, for the given reason, unless the condition holds."""
    if not condition:
        raise Decline(reason)


def require_cpu(condition: object, feature: str, actual: str) -> None:
    """Decline unless the CPU has `feature`. `actual` describes this CPU. By default `explain` hides this refusal."""
    require(condition, f"{CPU_REFUSAL_PREFIX}{feature}; got {actual}")


def is_cpu_refusal(reason: str) -> bool:
    """Whether `reason` comes from `require_cpu`, so that no change to the model would lift the refusal."""
    return reason.startswith(CPU_REFUSAL_PREFIX)


def suggest_name(name: str, known: Iterable[str]) -> str | None:
    """The name in `known` that is within a small edit distance of `name`, or else has `name` as a prefix."""
    import difflib  # noqa: PLC0415 - slow to import

    def compute_edit_distance(other: str) -> int:
        """The number of insertions and deletions that turn `name` into `other`, ignoring case."""
        blocks = difflib.SequenceMatcher(None, name.lower(), other.lower()).get_matching_blocks()
        return len(name) + len(other) - 2 * sum(block.size for block in blocks)

    names = sorted(known)
    candidates = [other for other in names if abs(len(other) - len(name)) <= MAX_EDIT_DISTANCE]
    nearest = min(candidates, key=compute_edit_distance, default=None)
    if nearest and compute_edit_distance(nearest) <= min(MAX_EDIT_DISTANCE, len(name) // 2):
        return nearest
    return next((other for other in names if len(name) >= MIN_PREFIX_LENGTH and other.startswith(name)), None)


def format_unknown_name(kind: str, name: str, known: Iterable[str]) -> str:
    """The error message for a `name` that is not in `known`: it suggests the closest match, or lists them all."""
    import difflib  # noqa: PLC0415 - slow to import

    names = sorted(known)
    nearest = difflib.get_close_matches(name, names, n=1)
    suggestion = f"did you mean {nearest[0]!r}?" if nearest else f"choose from: {', '.join(map(repr, names))}"
    return f"unknown {kind} {name!r}; {suggestion}"


def import_tools(module: str, feature: str) -> ModuleType:
    """Import `module` from opweld-tools. If that package is missing, the error names the `feature` that requires it."""
    try:
        importlib.import_module("opweld_tools")
    except ModuleNotFoundError:
        raise OpweldError(f"{feature} needs the package opweld-tools; install it beside opweld-core") from None
    return importlib.import_module(f"opweld_tools.{module}")


def get_logger() -> logging.Logger:
    """For modules that a cache hit imports."""
    import logging  # noqa: PLC0415 - slow to import

    return logging.getLogger("opweld")
