"""Builds the native objects of a plan, and records the calls as data from which the cache builds them again."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from opweld import Array
from opweld.plugins.installation import UncacheableError, find_cacheable_name, load_cacheable_function
from opweld_native import _native
from opweld_native.guards import GuardedStep, create_guarded_kernel

# A kind, and the arguments of its constructor. A record refers to the object of an earlier one by its index.
type Record = Sequence[Any]
type PlanStep = tuple[_native.Kernel, list[int], list[int], str]  # with its input slots, output slots and label


class ObjectBuilder:
    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count

    def build_constant(self, array: Array) -> _native.Constant:
        return _native.Constant(array, self._thread_count)

    def build_kernel(self, family: str, attrs: dict[str, Any], may_ignore: list[str]) -> _native.Kernel:
        return _native.Kernel(family, attrs, set(may_ignore), self._thread_count)

    def build_guarded_kernel(self, step: GuardedStep, implementation: Any) -> _native.Kernel:
        return create_guarded_kernel(step, implementation)

    def build_plan(
        self,
        slot_count: int,
        inputs: list[int],
        outputs: list[int],
        constants: Mapping[int, _native.Constant],
        steps: Sequence[PlanStep],
    ) -> _native.Plan:
        return _native.Plan(slot_count, inputs, outputs, constants, steps)


class RecordingBuilder(ObjectBuilder):
    def __init__(self, thread_count: int) -> None:
        super().__init__(thread_count)
        self._records: list[Record] = []
        self._indices: dict[object, int] = {}
        self._problems: list[str] = []

    def get_records(self) -> list[Record]:
        if self._problems:
            raise UncacheableError(self._problems[0])
        return self._records

    def build_constant(self, array: Array) -> _native.Constant:
        constant = super().build_constant(array)
        return self._add_record(constant, "constant", _native.get_constant_array(constant))

    def build_kernel(self, family: str, attrs: dict[str, Any], may_ignore: list[str]) -> _native.Kernel:
        kernel, weights = _native.record_weights(functools.partial(super().build_kernel, family, attrs, may_ignore))
        stored_attrs = {name: self._replace_kernels(attr) for name, attr in attrs.items()}
        return self._add_record(kernel, "kernel", family, stored_attrs, may_ignore, weights)

    def build_guarded_kernel(self, step: GuardedStep, implementation: Any) -> _native.Kernel:
        kernel, weights = _native.record_weights(functools.partial(super().build_guarded_kernel, step, implementation))
        call = implementation if isinstance(implementation, functools.partial) else None
        if (name := find_cacheable_name(call.func if call else implementation)) is None:
            self._problems.append(f"the function of {step.label} is not published as cacheable")
        arguments = (call.args, call.keywords) if call else ((), {})
        return self._add_record(kernel, "guarded", step, name, *arguments, weights)

    def build_plan(
        self,
        slot_count: int,
        inputs: list[int],
        outputs: list[int],
        constants: Mapping[int, _native.Constant],
        steps: Sequence[PlanStep],
    ) -> _native.Plan:
        plan = super().build_plan(slot_count, inputs, outputs, constants, steps)
        stored_constants = [(slot, self._indices[constant]) for slot, constant in constants.items()]
        stored_steps = [(self._indices[kernel], *rest) for kernel, *rest in steps]
        return self._add_record(plan, "plan", slot_count, inputs, outputs, stored_constants, stored_steps)

    def _add_record[T](self, built: T, *record: Any) -> T:
        self._indices[built] = len(self._records)
        self._records.append(record)
        return built

    def _replace_kernels(self, attr: Any) -> Any:
        if isinstance(attr, _native.Kernel):
            return {"index": self._indices[attr]}
        return [*map(self._replace_kernels, attr)] if isinstance(attr, list) else attr


def restore_plan(records: Sequence[Record], thread_count: int) -> _native.Plan:
    """Builds the object of each record, and returns the last. Arrays of weights are used in place."""
    builder = ObjectBuilder(thread_count)
    objects: list[Any] = []

    def resolve_kernels(attr: Any) -> Any:
        if isinstance(attr, dict):
            return objects[attr["index"]]
        return [*map(resolve_kernels, attr)] if isinstance(attr, list) else attr

    for record in records:
        match record:
            case ["constant", array]:
                objects.append(_native.share_constant(array))
            case ["kernel", family, stored_attrs, may_ignore, weights]:
                attrs = {name: resolve_kernels(attr) for name, attr in stored_attrs.items()}
                build = functools.partial(builder.build_kernel, family, attrs, may_ignore)
                objects.append(_native.restore_weights(build, weights))
            case ["guarded", step, name, arguments, keywords, weights]:
                implementation = functools.partial(load_cacheable_function(name), *arguments, **keywords)
                build = functools.partial(builder.build_guarded_kernel, GuardedStep(*step), implementation)
                objects.append(_native.restore_weights(build, weights))
            case ["plan", slot_count, inputs, outputs, stored_constants, stored_steps]:
                constants = {slot: objects[index] for slot, index in stored_constants}
                steps = [(objects[index], *rest) for index, *rest in stored_steps]
                objects.append(builder.build_plan(slot_count, inputs, outputs, constants, steps))
            case _:
                raise ValueError(f"expected a record of a constant, a kernel or a plan; got {record[0]!r}")
    if not isinstance(plan := objects[-1], _native.Plan):
        raise ValueError(f"expected a plan as the last record; got {records[-1][0]!r}")
    return plan
