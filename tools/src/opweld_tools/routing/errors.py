"""Errors that `except` clauses catch whether they name opweld's classes or ONNX Runtime's."""

# mypy: disable-error-code="import-untyped, import-not-found"

import functools
from typing import Any

from onnxruntime.capi import onnxruntime_pybind11_state as native

from opweld import InputError, OpweldError


def convert_error(error: OpweldError) -> Exception:
    """ONNX Runtime's class for a failed step depends on the operator, and is RuntimeError under a binding."""
    if isinstance(error, ValueError):  # ONNX Runtime raises ValueError for a missing input
        return error
    step_errors = () if isinstance(error, InputError) else (native.Fail, native.RuntimeException)
    return joined((type(error), native.InvalidArgument, *step_errors, RuntimeError), error.args)


def joined(classes: tuple[type, ...], arguments: tuple[Any, ...]) -> Exception:
    """Returns an error that is an instance of all `classes`. Pickled errors hold this function's name."""
    return _create_subclass(classes)(*arguments)


@functools.cache
def _create_subclass(classes: tuple[type, ...]) -> type[Exception]:
    members = {"__module__": classes[0].__module__, "__reduce__": lambda self: (joined, (classes, self.args))}
    return type(classes[0].__name__, classes, members)
