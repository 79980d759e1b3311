"""InferenceSession. What a cache hit does not need is imported where it is used."""
# ruff: noqa: PLC0415

from __future__ import annotations  # inspect.signature must not evaluate the names that are imported lazily

import copy
import functools
import itertools
import os
import threading
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from opweld.config_entries import warn_about_ignored_entries
from opweld.errors import OptionError, RunError, SlowModelWarning, get_logger
from opweld.formats.cache_directory import CacheDirectory
from opweld.formats.model_data import ModelLike
from opweld.formats.ort_format import check_output_name
from opweld.options import RunOptions, SessionOptions
from opweld.plugins.executors import find_executor
from opweld.session.binding import IOBinding, OrtValue
from opweld.session.caching import SessionCache
from opweld.session.compiled import CompiledModel
from opweld.session.metadata import ModelMetadata
from opweld.session.origin import Origin
from opweld.session.providers import CPU_PROVIDER, Providers, check_providers
from opweld.session.resources import resolve_thread_count
from opweld.session.seeding import get_seed
from opweld.session.signature import NodeArg, ScalarFeedShapes
from opweld.session.timed import TimedProgram
from opweld.session.variants import DEFAULT_VARIANT, Variant

if TYPE_CHECKING:
    from opweld.session.building import ProgramBuilder
    from opweld.session.recorder import Recorder
    from opweld.session.report import Report

MAX_VARIANTS = 4


class InferenceSession:
    """A loaded model. Any number of threads may call `run` at once."""

    _warns_if_slow = True

    def __init__(
        self,
        path_or_bytes: ModelLike,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **onnxruntime_settings: Any,
    ) -> None:
        if not isinstance(sess_options, SessionOptions | None):
            raise OptionError(f"sess_options must be an opweld.SessionOptions, not {type(sess_options)}")
        check_providers(providers)
        options = self._options = (sess_options or SessionOptions()).create_snapshot()
        warn_about_ignored_entries(options._entries)
        if options.optimized_model_filepath:
            check_output_name(options.optimized_model_filepath)
        self._recorder: Recorder | None = None
        if options.enable_profiling:
            from opweld.session import recorder

            self._recorder = recorder.Recorder(options.profile_file_prefix)
        self._origin = Origin(path_or_bytes)
        # Libraries that are handed a session read this private attribute of ONNX Runtime's.
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        self._seed = get_seed()
        if executor := find_executor():
            executor.update_resource_limits()
        self._executor = executor and executor.create_session_executor()
        self._origin.files.thread_count = resolve_thread_count(options)
        model = self._compiled_model = self._load_or_compile_model()
        self._default_program, self._signature = model.program, model.signature
        self._origin.files.release_pages()
        self._programs: dict[tuple[Variant, ScalarFeedShapes], TimedProgram] = {}
        self._locks: dict[int, threading.Lock] = {}  # by process: a fork may inherit one that is held
        if options.optimized_model_filepath:
            from opweld.session.optimizing import optimize

            optimize(self._origin.model, options.optimized_model_filepath, options)
        if self._recorder:
            self._recorder.record_load()
        if self._warns_if_slow and model.slow_steps:
            warnings.warn(f"{model.slow_steps}, which is slow; explain() says why", SlowModelWarning, stacklevel=2)

    def _load_or_compile_model(self) -> CompiledModel:
        directory = CacheDirectory.from_options(self._options)
        if directory is None or self._executor is None:
            return self._create_program_builder().compile_model()
        cache = SessionCache(directory, self._origin, self._options, self._executor, self._seed)
        if (model := cache.load_model()) is None:
            builder = self._create_program_builder()
            if not cache.can_store():
                return builder.compile_model()
            has_outside_plugins = not all(plugin.is_bundled for plugin in builder.compiler.selection.plugins.values())
            model = cache.store_model(
                builder.compile_model(is_exportable=True), has_outside_plugins=has_outside_plugins
            )
        model.program.trim_memory_after_load()
        return model

    def _create_program_builder(self) -> ProgramBuilder:
        from opweld.session import building

        return building.ProgramBuilder(self._origin, self._options, self._executor, self._seed)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """The named outputs, or all, as arrays that the caller owns."""
        return self._run(output_names, input_feed, run_options)

    def _run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
        overwritten: Mapping[str, str] | None = None,
    ) -> list[Any]:
        """`overwritten` names outputs, each with the input whose buffer it may reuse."""
        signature, stop, in_place = self._signature, None, None
        if run_options is not None:
            if run_options.terminate:
                raise RunError("the run options say to terminate")
            stop = getattr(run_options, "stop", None)  # ONNX Runtime's options have none
        output_indices = signature.get_output_indices(output_names) if output_names else None
        program, inputs = self._default_program, signature.get_exact_inputs(input_feed)
        if inputs is None or (program.size_check and not program.size_check.is_satisfied(inputs)):
            try:
                program, inputs = self._select_program(input_feed)
            except MemoryError as error:
                raise RunError(f"out of memory: {error}") from None
        if overwritten:
            input_indices = dict(zip(program.input_names, itertools.count()))
            aliased_indices = signature.get_output_indices(list(overwritten))
            in_place = dict(zip(aliased_indices, map(input_indices.__getitem__, overwritten.values()), strict=True))
        outputs: list[Any]
        if (recorder := self._recorder) is None:
            outputs = program.run(inputs, stop, in_place)
        else:
            start = time.perf_counter()
            outputs, seconds = program.run_timed(inputs, stop, in_place)
            recorder.trace.add_run(start, time.perf_counter() - start, program.steps, seconds)
        return outputs if output_indices is None else [*map(outputs.__getitem__, output_indices)]

    def explain(self) -> Report:
        """What fused, what did not and why, and which kernel runs each step. Print it, or use `to_dict()`."""
        return self._compiled_model.report

    def get_inputs(self) -> list[NodeArg]:
        return [item.arg for item in self._signature.inputs.values()]

    def get_outputs(self) -> list[NodeArg]:
        return list(self._signature.outputs)

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [item.arg for item in self._signature.overridable.values()]

    def get_modelmeta(self) -> ModelMetadata:
        return copy.deepcopy(self._compiled_model.metadata)

    def get_session_options(self) -> SessionOptions:
        return self._options.create_snapshot()

    def get_providers(self) -> list[str]:
        return [CPU_PROVIDER]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU_PROVIDER: {}}

    def set_providers(self, providers: Providers | None = None, provider_options: object = None) -> None:
        check_providers(providers)

    def disable_fallback(self) -> None:
        """There is one provider, and so no other to fall back on."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """Write the Chrome trace of all runs so far, and return its path: empty if profiling is off."""
        path = self._recorder.write_trace() if self._recorder else ""
        self._recorder = None
        return path

    def get_profiling_start_time_ns(self) -> int:
        return self._recorder.trace.start_ns if self._recorder else 0

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def create_ortvalue_from_shape_and_type(
        self, shape: Sequence[int], element_type: Any, device_type: str, device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        return OrtValue.ortvalue_from_shape_and_type(shape, element_type, device_type)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        iobinding.run(run_options)

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [OrtValue(array) for array in self.run(output_names, input_dict_ort_values, run_options)]

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: object,
        run_options: RunOptions | None = None,
    ) -> None:
        """Queue the request. Another thread runs it, and then calls `callback(outputs, user_data, error)`."""
        from opweld.session.async_requests import submit_request

        run_request = functools.partial(self.run, output_names, dict(input_feed), run_options)
        submit_request(run_request, callback, user_data, self._is_batching_requests)

    def _is_batching_requests(self) -> bool:
        return bool(self._default_program.is_batching_requests())

    def __getstate__(self) -> tuple[Any, ...]:
        options = self._options.create_snapshot()
        options.optimized_model_filepath = ""
        subclass_state = {name: value for name, value in vars(self).items() if name not in _OWN_STATE}
        return *self._origin.get_pickle_state(options), subclass_state

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        model, fingerprint, options, subclass_state = state
        InferenceSession.__init__(self, model, options)
        self._origin.check(*fingerprint)
        vars(self).update(subclass_state)

    def _select_program(self, input_feed: Mapping[str, Any]) -> tuple[TimedProgram, list[Any]]:
        """The program for any request, and its inputs."""
        feeds, named_dims_match = self._signature.convert_feeds(input_feed, allow_nonscalar_feeds=True)
        variant, scalar_shapes = (
            Variant.of(self._signature, feeds, named_dims_match),
            self._signature.get_scalar_feed_shapes(feeds),
        )
        if not variant.overridden and not scalar_shapes and self._can_use_default_program(feeds):
            return self._default_program, [feeds[name] for name in self._default_program.input_names]
        program = (
            self._default_program
            if variant == DEFAULT_VARIANT and not scalar_shapes
            else self._get_or_compile_variant(variant, scalar_shapes)
        )
        inputs = [feeds[name] for name in program.input_names]
        if program.size_check and not program.size_check.is_satisfied(inputs):
            program = self._get_or_compile_variant(variant._replace(nonzero_sizes=False), scalar_shapes)
        return program, inputs

    def _can_use_default_program(self, feeds: Mapping[str, Any]) -> bool:
        """Whether the default program's assumptions hold once the inputs of the other If branch are left out."""
        inputs = [feeds[name] for name in self._default_program.input_names]
        if not (unused_indices := self._compiled_model.unused_inputs.get_indices(inputs)):
            return False
        sizes: dict[str, int] = {}
        for index, declared in enumerate(self._signature.inputs.values()):
            if (
                declared.rank
                and index not in unused_indices
                and not declared.match_named_dims(inputs[index].shape, sizes)
            ):
                return False
        return not self._default_program.size_check or self._default_program.size_check.is_satisfied(
            inputs, unused_indices
        )

    def _get_or_compile_variant(self, variant: Variant, scalar_shapes: ScalarFeedShapes) -> TimedProgram:
        """Recompile for a request that violates the default program's assumptions, or return the cached program."""
        key = variant, scalar_shapes
        if program := self._programs.get(key):
            return program
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if key not in self._programs:
                reason = _describe_variant(variant, scalar_shapes)
                self._origin.require_intact(f"the model must be recompiled because {reason}")
                get_logger().warning("recompiling %s because %s", self._model_path or "the model", reason)
                if len(self._programs) >= MAX_VARIANTS:
                    del self._programs[next(iter(self._programs))]
                self._programs[key] = self._create_program_builder().compile_variant(variant, scalar_shapes)
                self._origin.files.release_pages()
            return self._programs[key]


def _describe_variant(variant: Variant, scalar_shapes: ScalarFeedShapes) -> str:
    reasons = {
        f"the request overrides the initializers {sorted(variant.overridden)}": variant.overridden,
        "input dimensions with the same name differ in size": not variant.named_dims_match,
        "an empty input makes a computed Reshape target 0": not variant.nonzero_sizes,
        f"the scalar inputs {sorted(name for name, _ in scalar_shapes)} have a nonzero rank": scalar_shapes,
    }
    return " and ".join(reason for reason, applies in reasons.items() if applies)


_OWN_STATE = """_compiled_model _default_program _executor _locks _model_path _options _origin _programs _recorder _seed
    _signature""".split()
