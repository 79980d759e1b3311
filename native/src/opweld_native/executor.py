"""The executor: builds a native plan from a schedule or from a cache entry, and runs it."""

import os
import weakref
from collections.abc import Buffer, Sequence
from typing import TYPE_CHECKING, Any

from opweld import RunError
from opweld.session import resources
from opweld_native import _native
from opweld_native.objects import ObjectBuilder, RecordingBuilder, restore_plan

if TYPE_CHECKING:
    from opweld import Schedule
    from opweld_native.weight_cache import SharedObjects

resources.set_bound_cpus({cpu for cpus in _native.get_openmp_places() for cpu in cpus})


class Program:
    _shared_objects: SharedObjects | None = None

    def __init__(self, schedule: Schedule, threads: int, *, is_exportable: bool = False) -> None:
        # A cache hit needs none of these, and they import onnx.
        from opweld_native import footprint, planner, weight_cache  # noqa: PLC0415

        # A plan without inputs only folds constants.
        cache = weight_cache.WeightCache(self._shared_objects if schedule.inputs else None)
        self._cache_entries = cache.entries
        self._builder = RecordingBuilder(threads) if is_exportable else ObjectBuilder(threads)
        plan = planner.Planner(self._builder, cache).build_plan(schedule)
        self._set_plan(plan, threads, footprint.estimate_request_bytes(schedule))

    def _set_plan(self, plan: _native.Plan, threads: int, request_bytes: int) -> None:
        self._threads, self._request_bytes = threads, request_bytes
        # Assigned, and so released, before the plan, whose destructor returns the freed memory to the system.
        self._batcher: _native.Batcher | None = None
        self._plan = plan

    def export_state(self) -> Any:
        """The argument of `restore_program`. It can be taken once, since it retains the unpacked weights."""
        builder, self._builder = self._builder, ObjectBuilder(self._threads)
        if not isinstance(builder, RecordingBuilder):
            raise TypeError("expected a program that was built with is_exportable=True and is not yet exported")
        return builder.get_records(), self._request_bytes

    @classmethod
    def restore_program(cls, state: Any, threads: int) -> Program:
        records, request_bytes = state
        program = cls.__new__(cls)
        program._set_plan(restore_plan(records, threads), threads, request_bytes)
        return program

    @staticmethod
    def describe_host() -> Any:
        config = _native.get_hardware_config()
        config["extensions"] = sorted(config["extensions"])
        variables = sorted(item for item in os.environ.items() if item[0].startswith(("ONEDNN_", "DNNL_")))
        return config, variables, _native.instruction_set(), _native.has_spare_adders(), _native.onednn_version()

    @staticmethod
    def update_resource_limits() -> None:
        nodes = resources.list_available_nodes()
        _native.set_memory_limit(resources.get_memory_limit())
        _native.configure_thread_pool(
            resources.count_available_cores(),
            [(node.cpus, node.core_count) for node in nodes] if len(nodes) > 1 else [],
            os.environ.get("OMP_WAIT_POLICY", "").lower() != "passive",
        )

    def enable_batching(self) -> None:
        self._batcher = _native.Batcher(self._plan)

    def is_batching_requests(self) -> bool:
        """Whether batching is enabled, and the latest request was short enough for it."""
        return self._batcher is not None and self._batcher.was_last_request_short

    def count_merged_requests(self) -> int:
        return self._batcher.merged_request_count if self._batcher else 0

    def trim_memory_after_load(self) -> None:
        """Call after a load. Releases its freed memory, and prefaults memory for the first request."""
        _native.trim_memory_after_load(self._request_bytes, self._threads)

    @staticmethod
    def create_session_executor() -> type[Program]:
        class SessionProgram(Program):
            _shared_objects = weakref.WeakValueDictionary()  # noqa: RUF012

        return SessionProgram

    @staticmethod
    def compute_checksum(data: Buffer, threads: int = 1) -> str:
        return "".join(f"{word:016x}" for word in _native.compute_checksum(data, threads))

    @staticmethod
    def guard_mapping(mapping: Buffer) -> None:
        weakref.finalize(mapping, _native.guard_mapping(mapping))

    def run(
        self, inputs: Sequence[Any], stop: bytearray | None = None, in_place: dict[int, int] | None = None
    ) -> list[Any]:
        """The outputs. Setting `stop[0]` from another thread ends the run with a RunError, at its next step.

        `in_place` maps the index of an output to that of an input whose memory the caller wants it in. Where a kernel
        has written it there, that output is the input array itself; otherwise it is a new array.
        """
        try:
            return self._plan.run(list(inputs), self._threads, stop, in_place, self._batcher)
        except (_native.Error, MemoryError) as error:
            raise _convert_run_error(error) from None

    def run_timed(
        self, inputs: Sequence[Any], stop: bytearray | None = None, in_place: dict[int, int] | None = None
    ) -> tuple[list[Any], list[float]]:
        """The outputs, and the seconds that each step took."""
        try:
            return self._plan.run_timed(list(inputs), self._threads, stop, in_place)
        except (_native.Error, MemoryError) as error:
            raise _convert_run_error(error) from None

    def run_profiled(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """The times and shapes of one run, with those inside each step. The keys are the fields of `PlanProfile`."""
        try:
            return self._plan.run_profiled(list(inputs), self._threads)
        except (_native.Error, MemoryError) as error:
            raise _convert_run_error(error) from None


def _convert_run_error(error: Exception) -> RunError:
    return RunError(f"out of memory: {error}" if isinstance(error, MemoryError) else str(error))
