"""A CPU inference engine for ONNX models in which every graph fusion is a plugin."""

from typing import TYPE_CHECKING, Any

from opweld import errors, lazy_exports

if TYPE_CHECKING:
    from opweld._api import *  # noqa: F403

__version__ = "0.3.0"

# These are imported without `_api`. A session from the cache needs no others, and only `optimize` imports onnx.
_NAMES_BY_MODULE = {
    "errors": """Decline InputError ModelError OptionError OpweldError PluginError RunError SlowModelWarning
        UnsupportedError""",
    "ir.graph": "Array",
    "options": "ExecutionMode ExecutionOrder GraphOptimizationLevel RunOptions SessionOptions",
    "plugins.hooks": "hookimpl",
    "session.binding": "IOBinding OrtValue",
    "session.inference": "InferenceSession",
    "session.metadata": "ModelMetadata",
    "session.optimizing": "optimize",
    "session.providers": """disable_telemetry_events get_all_providers get_available_providers get_device
        set_default_logger_severity set_default_logger_verbosity""",
    "session.report": "Report",
    "session.seeding": "set_seed",
    "session.signature": "NodeArg",
}
_MODULE_BY_NAME = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}
_TOOLS_MODULE_BY_NAME = {"Profile": "profiling", "profile": "profiling", "replace_onnxruntime": "routing"}


def __getattr__(name: str) -> Any:
    if name in _TOOLS_MODULE_BY_NAME:
        return getattr(errors.import_tools(_TOOLS_MODULE_BY_NAME[name], f"opweld.{name}"), name)
    return lazy_exports.load_export(__name__, name, _MODULE_BY_NAME.get(name))


def __dir__() -> list[str]:
    return lazy_exports.list_exports(__name__)
