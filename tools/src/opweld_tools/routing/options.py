"""Converts ONNX Runtime's options to opweld's. Many settings have no getter, so method calls are recorded."""

# mypy: disable-error-code="import-untyped, import-not-found"

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import onnxruntime

import opweld
from opweld.tooling import ModelSource
from opweld_tools.routing.probing import infer_free_dimensions

_COPIED_FIELDS = ("intra_op_num_threads", "enable_profiling", "profile_file_prefix")
_FORWARDED_CALLS = ("add_free_dimension_override_by_name", "add_session_config_entry")
_OPAQUE_CALLS = (
    "add_external_initializers",
    "add_external_initializers_from_files_in_memory",
    "add_free_dimension_override_by_denotation",
    "add_free_dimension_override_by_name",
    "add_initializer",
    "add_provider",
    "add_provider_for_devices",
    "add_session_config_entry",
    "register_custom_ops_library",
    "set_provider_selection_policy",
    "set_provider_selection_policy_delegate",
)
# Config entries cannot be enumerated, so those that affect what loads or how inputs are read are queried by key.
_CONFIG_KEYS = (
    "session.gqa_value_layout",
    "session.load_model_format",
    "session.model_external_initializers_file_folder_path",
)

_fully_recorded: weakref.WeakSet[object] = weakref.WeakSet()  # options that were constructed after the patch
_recorded_calls: weakref.WeakKeyDictionary[object, list[tuple[str, tuple[object, ...]]]] = weakref.WeakKeyDictionary()
_converted_run_options: weakref.WeakKeyDictionary[object, opweld.RunOptions] = weakref.WeakKeyDictionary()


def patch_options() -> None:
    """Starts recording changes to ONNX Runtime's options and seed."""
    for owner, names in (onnxruntime.SessionOptions, _OPAQUE_CALLS), (onnxruntime.RunOptions, ["add_active_adapter"]):
        for name in filter(functools.partial(hasattr, owner), names):
            setattr(owner, name, _record_calls(name, getattr(owner, name)))
        owner.__init__ = _wrap_constructor(owner.__init__)
    terminate, set_seed = onnxruntime.RunOptions.terminate, onnxruntime.set_seed

    def set_terminate(options: Any, value: bool) -> None:
        terminate.__set__(options, value)
        convert_run_options(options).terminate = bool(value)

    def set_both_seeds(seed: int) -> None:
        set_seed(seed)
        opweld.set_seed(seed)

    onnxruntime.RunOptions.terminate = property(terminate.__get__, set_terminate, doc=terminate.__doc__)
    onnxruntime.set_seed = set_both_seeds


def _wrap_constructor(constructor: Callable[..., None]) -> Callable[..., None]:
    def initialize_options(options: object, *arguments: object, **keywords: object) -> None:
        constructor(options, *arguments, **keywords)
        _fully_recorded.add(options)

    return initialize_options


def _record_calls(name: str, method: Callable[..., object]) -> Callable[..., object]:
    def call_method(options: object, *arguments: object, **keywords: object) -> object:
        result = method(options, *arguments, **keywords)
        _recorded_calls.setdefault(options, []).append((name, (*arguments, *keywords.values())))
        return result

    return call_method


def convert_run_options(ort_options: Any) -> opweld.RunOptions:
    """Returns options whose `terminate` follows that of `ort_options`."""
    if isinstance(ort_options, opweld.RunOptions):
        return ort_options
    return _converted_run_options.get(ort_options) or _converted_run_options.setdefault(
        ort_options, opweld.RunOptions(terminate=ort_options.terminate)
    )


def has_adapters(ort_options: Any, accepts_adapters: bool) -> bool:
    """Run options that predate the patch may hold any adapter that the model accepts."""
    is_native = isinstance(ort_options, onnxruntime.RunOptions)
    return is_native and (ort_options in _recorded_calls or (accepts_adapters and ort_options not in _fully_recorded))


def convert_session_options(
    ort_options: Any, preset: opweld.SessionOptions, model: str | bytes
) -> opweld.SessionOptions:
    """Returns `preset` with its defaults replaced from `ort_options`, or raises UnsupportedError."""
    options, defaults = preset.create_snapshot(), opweld.SessionOptions()
    if ort_options is None:
        return options
    if not isinstance(ort_options, onnxruntime.SessionOptions):
        raise opweld.UnsupportedError(f"sess_options is a {type(ort_options).__name__}; expected SessionOptions")
    if ort_options.optimized_model_filepath:
        raise opweld.UnsupportedError(
            f"its options set optimized_model_filepath to {ort_options.optimized_model_filepath!r}"
        )
    for name, arguments in _recorded_calls.get(ort_options, ()):
        if name not in _FORWARDED_CALLS:
            raise opweld.UnsupportedError(f"its options use {name}")
        getattr(options, name)(*arguments)
    _copy_config_entries(ort_options, options)
    try:
        options.check()
    except opweld.OptionError as error:
        raise opweld.UnsupportedError(str(error)) from error
    if ort_options not in _fully_recorded:
        options.free_dimensions |= infer_free_dimensions(ort_options, ModelSource(model, options).proto.graph)
    for name in _COPIED_FIELDS:
        if getattr(options, name) == getattr(defaults, name):
            setattr(options, name, getattr(ort_options, name))
    options.intra_op_num_threads = max(options.intra_op_num_threads, 0)
    return options


def _copy_config_entries(source: Any, target: Any) -> None:
    for key in _CONFIG_KEYS:
        with contextlib.suppress(RuntimeError):  # raised for an absent entry
            target.add_session_config_entry(key, source.get_session_config_entry(key))


def copy_options(ort_options: Any, target: Any = None) -> Any:
    """Copies `ort_options` to `target`, or to new options."""
    target = target or onnxruntime.SessionOptions()
    if ort_options is not None:
        for name, member in vars(onnxruntime.SessionOptions).items():
            if isinstance(member, property) and member.fset:
                setattr(target, name, getattr(ort_options, name))
        for name, arguments in _recorded_calls.get(ort_options, ()):
            getattr(target, name)(*arguments)
    return target


class RoutedOptions(onnxruntime.SessionOptions):  # type: ignore[misc]
    """A routed session's options. They are valid for either engine, and expose opweld's settings too."""

    def __init__(self, ort_options: Any, opweld_options: opweld.SessionOptions) -> None:
        super().__init__()
        self._opweld_options, self._source = opweld_options, ort_options
        copy_options(ort_options, self)
        if ort_options is not None and ort_options not in _fully_recorded:
            for name, size in opweld_options.free_dimensions.items():
                self.add_free_dimension_override_by_name(name, size)
            _copy_config_entries(ort_options, self)
        for name in _COPIED_FIELDS:
            setattr(self, name, getattr(opweld_options, name))

    def get_session_config_entry(self, key: str) -> Any:
        with contextlib.suppress(RuntimeError, AttributeError):  # entries that predate the patch cannot be enumerated
            return self._source.get_session_config_entry(key)
        return super().get_session_config_entry(key)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_opweld_options"), name)
