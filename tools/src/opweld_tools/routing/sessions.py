"""Puts opweld behind `onnxruntime.InferenceSession`.

ONNX Runtime's constructor runs unchanged, and only the C++ session that it would create is replaced. So a library that
imported the class earlier is reached, and subclasses, `isinstance` and private attributes work.
"""

# mypy: disable-error-code="import-untyped, import-not-found"

import functools
import os
import warnings
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnxruntime
from onnxruntime.capi import _pybind_state

import opweld
from opweld.tooling import describe_slow_steps, use_default_seed
from opweld_tools.routing import options
from opweld_tools.routing.backend import Backend, SessionProxy, UnroutedSession
from opweld_tools.routing.errors import joined
from opweld_tools.routing.probing import infer_seed
from opweld_tools.routing.route import ONNXRUNTIME, OPWELD, Decision, Route, active_routes

_CPU_PROVIDERS = {
    "CPUExecutionProvider",
    "AzureExecutionProvider",
}  # the second is in every build, and runs no ONNX operator


class _QuietSession(opweld.InferenceSession):  # stored pickles hold this name
    _warns_if_slow = False  # such a model is left to ONNX Runtime


@dataclass
class PendingSession:
    """An `onnxruntime.InferenceSession` whose constructor is running."""

    session: Any
    providers: Sequence[Any] | None
    create_on_onnxruntime: Callable[[], None]  # finishes it as if there were no route

    @property
    def model(self) -> str | bytes:
        return self.session._model_path or self.session._model_bytes or b""

    @property
    def label(self) -> str:
        model = self.model
        return model if isinstance(model, str) else f"{len(model)} bytes with CRC {zlib.crc32(model):08x}"

    def create_backend(self, preset: opweld.SessionOptions, **overrides: Any) -> Backend:
        """Loads the model in opweld. Raises ModelError if ONNX Runtime should keep it."""
        requested = {item[0] if isinstance(item, tuple | list) else item for item in self.providers or ()}
        if devices := requested & set(onnxruntime.get_available_providers()) - _CPU_PROVIDERS:
            raise opweld.UnsupportedError(f"it requests the providers {', '.join(sorted(devices))}")
        ort_options = self.session._sess_options_initial
        opweld_options = options.convert_session_options(ort_options, preset, self.model)
        for name, value in overrides.items():
            setattr(opweld_options, name, value)
        with use_default_seed(infer_seed()):
            session = _QuietSession(self.model, opweld_options)
        if slow_steps := describe_slow_steps(session.explain()):
            raise opweld.UnsupportedError(slow_steps)
        return Backend(session, os.path.abspath(self.model) if self.session._model_path else self.model, ort_options)


def choose_engine(route: Route, pending: PendingSession) -> Decision:
    """Finishes the session on opweld if possible, and otherwise on ONNX Runtime."""
    try:
        _attach_backend(pending.session, pending.create_backend(route.options))
        decision = Decision(pending.label, OPWELD, "every heavy step has a native kernel")
    except (opweld.ModelError, opweld.PluginError) as refusal:
        try:
            pending.create_on_onnxruntime()
        except Exception as error:
            if type(error).__module__.startswith("onnxruntime"):
                raise joined((type(refusal), type(error)), error.args) from refusal
            raise
        decision = Decision(pending.label, ONNXRUNTIME, str(refusal))
    route.record_decision(decision)
    return decision


def create_routed_session(route: Route, pending: PendingSession) -> None:
    model, engine, reason = choose_engine(route, pending)
    if engine == ONNXRUNTIME:
        warnings.warn(f"opweld leaves the model {model!r} to ONNX Runtime: {reason}", stacklevel=4)


def start_route(route: Route, make_session: Callable[[Route, PendingSession], None]) -> None:
    _patch_onnxruntime()
    active_routes[route] = make_session


@functools.cache
def _patch_onnxruntime() -> None:
    native_binding = _pybind_state.SessionIOBinding

    def create_binding(backend: Any) -> Any:
        return backend.create_binding() if isinstance(backend, SessionProxy) else native_binding(backend)

    onnxruntime.InferenceSession._create_inference_session = _create_inference_session
    _pybind_state.SessionIOBinding = create_binding
    options.patch_options()


def _create_inference_session(session: Any, providers: Sequence[Any] | None, *arguments: Any, **keywords: Any) -> None:
    """`set_providers` calls this again; the session then keeps its route, even after `undo()`."""
    original = functools.partial(UnroutedSession._create_inference_session, session, providers, *arguments, **keywords)
    vars(session).pop("_validate_input", None)
    if type(session) is RoutedSession:
        session.__class__ = onnxruntime.InferenceSession
    if "_opweld_route" not in vars(session):
        session._opweld_route = [*active_routes.items()][-1] if active_routes else None
    if session._opweld_route is None:
        original()
    else:
        route, make_session = session._opweld_route
        make_session(route, PendingSession(session, providers, original))


def _attach_backend(session: Any, backend: Backend) -> None:
    """Set what ONNX Runtime's own `_create_inference_session` does."""
    memory = onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_DEVICE_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    )
    vars(session).update(
        _sess=backend,
        _sess_options=backend.session_options,
        _inputs_meta=backend.inputs_meta,
        _outputs_meta=backend.outputs_meta,
        _overridable_initializers=backend.overridable_initializers,
        _input_meminfos=[memory] * len(backend.inputs_meta),
        _output_meminfos=[memory] * len(backend.outputs_meta),
        _input_epdevices=[None] * len(backend.inputs_meta),
        _model_meta=backend.model_meta,
        _providers=backend.get_providers(),
        _fallback_providers=backend.get_providers(),
        _provider_options=backend.get_provider_options(),
        _profiling_start_time_ns=backend.get_profiling_start_time_ns,
        _validate_input=lambda _names: None,  # opweld validates the names, and raises an error of both classes
    )
    if type(session) is onnxruntime.InferenceSession:
        session.__class__ = RoutedSession


class RoutedSession(onnxruntime.InferenceSession, opweld.InferenceSession):  # type: ignore[misc]
    """A session of both engines' classes: ONNX Runtime's methods, and opweld's `explain` and pickling."""

    def run(self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        return self._sess.run(output_names, input_feed, run_options)

    def _run(self, *request: Any, **keywords: Any) -> Any:
        return self._sess.session._run(*request, **keywords)  # for an opweld.IOBinding

    def explain(self) -> Any:
        return self._sess.session.explain()

    def __reduce__(self) -> tuple[Any, ...]:
        attributes = {name: value for name, value in vars(self).items() if not name.startswith("_")}
        return _restore, (self._sess.session, self._model_path), attributes or None

    def __setstate__(self, attributes: Any) -> None:
        self.__dict__.update(attributes)


def _restore(opweld_session: opweld.InferenceSession, path: str | None) -> Any:
    """Unpickles a routed session, with or without an active route. Stored pickles hold this function's name."""
    model: Any = path or opweld_session._origin.model

    def attach_restored(route: Route, pending: PendingSession) -> None:
        _attach_backend(pending.session, Backend(opweld_session, model, None))
        session._opweld_route = route, create_routed_session

    _patch_onnxruntime()
    session = object.__new__(onnxruntime.InferenceSession)
    session._opweld_route = Route(opweld_session.get_session_options()), attach_restored
    session.__init__(model)
    return session
