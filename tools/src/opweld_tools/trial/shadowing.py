"""Runs inside the program: times each session's requests, and repeats them on opweld."""

# mypy: disable-error-code="import-untyped, import-not-found"

import contextlib
import copy
import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime
from onnxruntime.capi import _pybind_state

from opweld.tooling import has_random_operators
from opweld_tools.accuracy import DEFAULT_PRECISION
from opweld_tools.routing import sessions
from opweld_tools.routing.backend import Backend, SessionProxy, get_array_view
from opweld_tools.routing.options import copy_options
from opweld_tools.routing.route import ONNXRUNTIME, OPWELD, Route
from opweld_tools.trial.comparison import ObservedRequest, OutputComparer
from opweld_tools.trial.phases import PhaseScheduler
from opweld_tools.trial.saved_requests import RequestSaver
from opweld_tools.trial.statistics import (
    DEFAULT_PRECISION_ENGINE,
    SKIP_PADDING_ENGINE,
    TRIAL_VARIABLE,
    ModelStatistics,
    Settings,
    StatisticsWriter,
)

MAX_SPIN_SECONDS = 0.003  # OpenMP's threads stay busy for about this long after a run
MAX_LABEL_INPUTS = 3
COMPARISON_PHASE = "comparison"  # scheduled like an engine, so that it takes no core from a timed request

TimedOutputs = tuple[list[Any] | Exception, float]  # the outputs, and the seconds that they took

_scheduler = PhaseScheduler()
os.register_at_fork(after_in_child=_scheduler.reset_state)


def start_trial() -> None:
    directory = Path(os.environ[TRIAL_VARIABLE])
    install_trial_route(directory, Settings.load_from(directory))


def install_trial_route(directory: Path, settings: Settings) -> Route:
    route = Route(settings.options)
    if settings.switch:
        sessions.start_route(route, functools.partial(_create_switched_session, directory))
    else:
        sessions.start_route(route, functools.partial(_create_shadowed_session, directory, settings))
    return route


def _create_switched_session(directory: Path, route: Route, pending: sessions.PendingSession) -> None:
    _, engine, reason = sessions.choose_engine(route, pending)
    initial = ModelStatistics(_get_model_label(pending), refusal="" if engine == OPWELD else reason)
    pending.session._sess = ShadowedSession(pending.session._sess, engine, {}, StatisticsWriter(directory, initial))


def _create_shadowed_session(
    directory: Path, settings: Settings, route: Route, pending: sessions.PendingSession
) -> None:
    initial, shadows, comparer = ModelStatistics(""), {}, None
    try:
        shadows[OPWELD] = pending.create_backend(route.options, enable_profiling=False)
        report = shadows[OPWELD].session.explain()
        initial.is_random = has_random_operators(report)
        opweld_options = shadows[OPWELD].session.get_session_options()
        comparer = OutputComparer(pending.model, opweld_options, settings.top_k)
        if opweld_options.precision != DEFAULT_PRECISION:
            shadows[DEFAULT_PRECISION_ENGINE] = pending.create_backend(
                route.options, enable_profiling=False, precision=DEFAULT_PRECISION
            )
        if any("skip_padding" in refusal.reason for item in report.passes for refusal in item.declined):
            shadows[SKIP_PADDING_ENGINE] = pending.create_backend(
                route.options, enable_profiling=False, skip_padding=True
            )
    except Exception as error:  # the program must run as it would without the trial
        initial.refusal, shadows, comparer = str(error) or repr(error), {}, None
    if shadows:  # ONNX Runtime's threads would keep spinning while opweld is timed
        options = pending.session._sess_options = copy_options(pending.session._sess_options)
        options.add_session_config_entry("session.force_spinning_stop", "1")
    pending.create_on_onnxruntime()
    initial.model = _get_model_label(pending)
    model = initial.model if pending.session._model_path else pending.model
    saver = RequestSaver(directory, model) if settings.saves_requests and shadows else None
    pending.session._sess = ShadowedSession(
        pending.session._sess, ONNXRUNTIME, shadows, StatisticsWriter(directory, initial), comparer, saver
    )


def _get_model_label(pending: sessions.PendingSession) -> str:
    """A model without a file is named after its graph and inputs. The session must be created."""
    if pending.session._model_path:
        return os.path.abspath(pending.label)
    names = [item.name for item in pending.session.get_inputs()]
    input_names = ", ".join(names[:MAX_LABEL_INPUTS] + ["..."] * (len(names) > MAX_LABEL_INPUTS))
    return f"{pending.session.get_modelmeta().graph_name}({input_names}), {pending.label}"


class ShadowedSession(SessionProxy):
    """Returns the outputs of `inner`, and repeats each request on the `shadows`."""

    def __init__(
        self,
        inner: Any,
        engine: str,
        shadows: Mapping[str, Backend],
        writer: StatisticsWriter,
        comparer: OutputComparer | None = None,
        saver: RequestSaver | None = None,
    ) -> None:
        self._inner, self._engine, self._shadows, self._writer, self._saver = inner, engine, shadows, writer, saver
        self._comparer = comparer
        self._backends = [item for item in (inner, *shadows.values()) if isinstance(item, Backend)]
        self._warm_process_id = 0  # a forked worker starts its threads and faults its pages in again

    def is_batching_requests(self) -> bool:
        return any(backend.is_batching_requests() for backend in self._backends)

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], run_options: Any) -> Any:
        def observe_request() -> ObservedRequest:
            arrays = {
                name: get_array_view(value._ortvalue) if isinstance(value, onnxruntime.OrtValue) else value
                for name, value in feeds.items()
            }
            return ObservedRequest(arrays, output_names or [item.name for item in self._inner.outputs_meta], outputs)

        state = self._get_warmup_state()
        outputs, seconds = _time_call(self._engine, self._inner.run, output_names, feeds, run_options)
        results = self._run_shadows(lambda name: self._shadows[name].run(output_names, feeds, run_options))
        self._record_request(observe_request, seconds, results, run_options, state)
        return outputs

    def run_with_ort_values(self, feeds: Mapping[str, Any], output_names: Sequence[str], run_options: Any) -> Any:
        def get_feeds() -> dict[str, Any]:
            return {name: get_array_view(value) for name, value in feeds.items()}

        def observe_request() -> ObservedRequest:
            return ObservedRequest(get_feeds(), output_names, [get_array_view(value) for value in values])

        state = self._get_warmup_state()
        values, seconds = _time_call(self._engine, self._inner.run_with_ort_values, feeds, output_names, run_options)
        results = self._run_shadows(lambda name: self._shadows[name].run(output_names, get_feeds(), run_options))
        self._record_request(observe_request, seconds, results, run_options, state)
        return values

    def create_binding(self) -> ShadowedBinding:
        shadows = {name: shadow.create_binding() for name, shadow in self._shadows.items()}
        return ShadowedBinding(_pybind_state.SessionIOBinding(self._inner), shadows)

    def run_with_iobinding(self, binding: ShadowedBinding, run_options: Any) -> None:
        def run_shadow(name: str) -> list[Any]:
            self._shadows[name].run_with_iobinding(binding.shadows[name], run_options)
            outputs = binding.shadows[name].opweld_binding.get_outputs()
            return [value.numpy() for value in outputs] + [actual for actual, _ in binding.exposed_outputs]

        def observe_request() -> ObservedRequest:
            shadow = binding.shadows[OPWELD]
            outputs = binding.inner.copy_outputs_to_cpu() + [expected for _, expected in binding.exposed_outputs]
            return ObservedRequest(feeds or shadow.get_bound_inputs(), shadow.list_bound_outputs(), outputs)

        # An output may be bound over an input, so the inputs are copied first, and the shadows run first.
        feeds = copy.deepcopy(binding.shadows[OPWELD].get_bound_inputs()) if self._saver else {}
        state = self._get_warmup_state()
        results = self._run_shadows(run_shadow)
        _wait_for_idle_workers(results[OPWELD][1] if results else 0)
        _, seconds = _time_call(self._engine, self._inner.run_with_iobinding, binding.inner, run_options)
        self._record_request(observe_request, seconds, results, run_options, state)

    def _get_warmup_state(self) -> object:
        """A request is a warm-up if this value changes while it runs."""
        return self._warm_process_id, [backend.list_compiled_variants() for backend in self._backends]

    def _run_shadows(self, run: Callable[[str], list[Any]]) -> dict[str, TimedOutputs]:
        results: dict[str, TimedOutputs] = {}
        for name in self._shadows:
            try:
                results[name] = _time_call(name, run, name)
            except Exception as error:
                results[name] = error, 0.0
        return results

    def _record_request(
        self,
        observe_request: Callable[[], ObservedRequest],
        seconds: float,
        results: dict[str, TimedOutputs],
        run_options: Any,
        initial_warmup_state: object,
    ) -> None:
        self._warm_process_id = os.getpid()
        is_warmup = self._get_warmup_state() != initial_warmup_state
        statistics = ModelStatistics("", request_count=1, warmup_count=int(is_warmup))
        try:
            for actual, _ in results.values():
                if isinstance(actual, Exception):
                    raise actual
            if self._comparer:
                with _scheduler.time_request(COMPARISON_PHASE):
                    _wait_for_idle_workers(results[OPWELD][1])
                    request = observe_request()
                    self._comparer.compare_request(request, results[OPWELD][0], statistics)  # type: ignore[arg-type]
                    if self._saver:
                        self._saver.save_if_largest(statistics, request.feeds)
            engine_seconds = {self._engine: seconds} | {name: result[1] for name, result in results.items()}
            (statistics.warmup_seconds if is_warmup else statistics.seconds).update(engine_seconds)
        except Exception as error:
            if run_options is None or not run_options.terminate:
                statistics.failure_count, statistics.error_class = 1, type(error).__name__
        self._writer.add_request(statistics)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)


class ShadowedBinding:
    """The shadows read the program's inputs, and never write to its outputs."""

    def __init__(self, inner: Any, shadows: Mapping[str, Any]) -> None:
        self.inner, self.shadows = inner, shadows
        # The buffers of both engines that get_outputs returned. The next run must overwrite both or neither.
        self.exposed_outputs: list[tuple[Any, Any]] = []

    def get_outputs(self) -> Any:
        outputs = self.inner.get_outputs()
        if shadow := self.shadows.get(OPWELD):
            pairs = zip(shadow.opweld_binding.get_outputs(), outputs, strict=True)
            with contextlib.suppress(Exception):  # the program must run as it would without the trial
                self.exposed_outputs = [(own.numpy(), get_array_view(other)) for own, other in pairs if own.is_tensor()]
        return outputs

    def __getattr__(self, method: str) -> Any:
        inner_method = getattr(object.__getattribute__(self, "inner"), method)
        if not method.startswith(("bind_", "clear_")):
            return inner_method

        def call_method(*arguments: Any) -> None:
            inner_method(*arguments)
            if "output" in method:
                self.exposed_outputs = []
            for shadow in self.shadows.values():
                if method in ("bind_output", "bind_ortvalue_output"):
                    shadow.opweld_binding.bind_output(arguments[0])
                    continue
                try:
                    getattr(shadow, method)(*arguments)
                except Exception:  # the next request then counts as failed
                    shadow.clear_binding_inputs()

        return call_method


def _wait_for_idle_workers(request_seconds: float) -> None:
    if request_seconds > MAX_SPIN_SECONDS / 10:
        time.sleep(min(request_seconds, MAX_SPIN_SECONDS))


def _time_call(engine: str, function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    with _scheduler.time_request(engine) as timer:
        result = function(*arguments)
    return result, timer.seconds
