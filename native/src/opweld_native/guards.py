"""Guards kernels that are written in Python or come in a capsule, so that their faults are reported by name."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from opweld import OpweldError, PluginError
from opweld_native import _native

Size = int | tuple[int, int] | None  # a number, the input and axis that have it, or not known
Expected = tuple[str | None, list[Size] | None]  # an output's element type and shape
RaiseError = Callable[[str], NoReturn]


class GuardedStep(NamedTuple):
    """Holds no `Step`, which would retain the whole graph, and so the mapping of the model's file."""

    label: str
    plugin: str
    is_capsule: bool
    expected_outputs: list[Expected]


def is_capsule(item: object) -> bool:
    """Whether `item` is a PyCapsule."""
    return type(item).__name__ == "PyCapsule"


def create_guarded_kernel(step: GuardedStep, implementation: Any) -> _native.Kernel:
    """`implementation` is a function of arrays, or for a capsule step the capsule or its factory."""

    def raise_plugin_error(problem: str) -> NoReturn:
        raise PluginError.from_plugin(step.plugin, f"{step.label} {problem}")

    if step.is_capsule:
        capsule = _create_capsule(implementation, raise_plugin_error)
        return _native.kernel_from_capsule(capsule, step.expected_outputs, raise_plugin_error)

    def handle_error(error: BaseException) -> NoReturn:
        try:
            raise error
        except OpweldError:
            raise
        except Exception, SystemExit:
            raise_plugin_error(f"failed: {error!r}")

    return _native.kernel_from_function(implementation, step.expected_outputs, raise_plugin_error, handle_error)


def _create_capsule(capsule_or_factory: Any, raise_plugin_error: RaiseError) -> object:
    try:
        capsule = capsule_or_factory() if callable(capsule_or_factory) else capsule_or_factory
    except OpweldError:
        raise
    except Exception as error:
        raise_plugin_error(f"failed to make its capsule: {error!r}")
    if not is_capsule(capsule):
        raise_plugin_error(f"gave {type(capsule).__name__}, not a capsule")
    return capsule
