"""Routes the sessions of libraries that import onnxruntime themselves."""

import importlib

from opweld import OpweldError, SessionOptions
from opweld_tools.routing.route import Decision, Route
from opweld_tools.routing.workers import propagate_routes

__all__ = ["Decision", "Route", "replace_onnxruntime"]


def replace_onnxruntime(options: SessionOptions | None = None) -> Route:
    """From now on, `onnxruntime.InferenceSession(...)` runs on opweld, even in modules that were imported earlier.

    Non-default values in `options` override the caller's ONNX Runtime options. A model that opweld cannot run, or
    would run slowly, is left to ONNX Runtime with a warning.
    """
    route = Route((options or SessionOptions()).create_snapshot(), is_inherited=True)
    try:
        importlib.import_module("onnxruntime")
    except ImportError as error:
        raise OpweldError(f"there is no onnxruntime to replace ({error}); use `import opweld as ort`") from error
    from opweld_tools.routing import sessions  # noqa: PLC0415 (it imports onnxruntime)

    sessions.start_route(route, sessions.create_routed_session)
    propagate_routes()
    return route
