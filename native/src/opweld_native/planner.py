"""Turns a schedule into a native plan."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from opweld import Graph, ModelError, PluginError, Recipe, Schedule, Step, Value, release_pages
from opweld_native import _native, capsules
from opweld_native.guards import Expected, GuardedStep
from opweld_native.objects import ObjectBuilder
from opweld_native.weight_cache import WeightCache

OMITTED = -1


class Planner:
    def __init__(self, builder: ObjectBuilder, cache: WeightCache) -> None:
        self._builder = builder
        self._cache = cache

    def build_plan(self, schedule: Schedule) -> _native.Plan:
        slots: dict[Value, int] = {}

        def assign_slots(values: Sequence[Value | None]) -> list[int]:
            return [OMITTED if value is None else slots.setdefault(value, len(slots)) for value in values]

        inputs, outputs = assign_slots(schedule.inputs), assign_slots(schedule.outputs)
        step_slots = [
            (assign_slots(step.inputs), assign_slots(step.node.outputs), _format_label(step)) for step in schedule.steps
        ]
        # A weight is in memory twice while it is copied or packed, so building the largest first lowers the peak.
        built: dict[int, Any] = {}
        parts: list[Step | Value] = [*schedule.steps, *(value for value in slots if value.constant is not None)]
        for part in sorted(parts, key=_count_weight_bytes, reverse=True):
            built[id(part)] = (
                self._build_constant(part)
                if isinstance(part, Value)
                else self._build_step_kernel(part, _format_label(part))
            )
        constants = {slot: built[id(value)] for value, slot in slots.items() if value.constant is not None}
        steps = [(built[id(step)], *slot_lists) for step, slot_lists in zip(schedule.steps, step_slots, strict=True)]
        return self._builder.build_plan(len(slots), inputs, outputs, constants, steps)

    def _build_constant(self, value: Value) -> _native.Constant:
        array = value.known_constant()
        release_pages(array)  # reading the graph may have mapped the whole file
        try:
            constant = self._cache.get_or_build(array, functools.partial(self._builder.build_constant, array))
        except _native.Error as error:
            raise ModelError(f"constant {value.name!r}: {error}") from None
        release_pages(array)
        return constant

    def _build_step_kernel(self, step: Step, label: str) -> _native.Kernel:
        if not isinstance(step.implementation, Recipe):
            return self._build_guarded_kernel(step, step.implementation, is_capsule=False)
        if step.implementation.family == capsules.FAMILY:
            return self._build_guarded_kernel(step, step.implementation.attrs["capsule"], is_capsule=True)
        arrays: list[Any] = []
        implementation = step.implementation
        if step.flushes_subnormals:
            implementation = Recipe("flush_subnormals", {"kernel": implementation})
        try:
            kernel: _native.Kernel = self._convert_attribute(implementation, step, arrays)
        except (_native.Error, RuntimeError, IndexError, TypeError, ValueError) as error:
            if isinstance(error, TypeError | RuntimeError) or str(error).startswith("there is no kernel family"):
                raise PluginError.from_plugin(step.plugin, f"kernel {step.kernel!r} on {step.node}: {error}") from error
            raise ModelError(f"{label}: {error}") from None
        for array in arrays:
            release_pages(array)
        step.variant = kernel.variant
        return kernel

    def _build_guarded_kernel(self, step: Step, implementation: Any, *, is_capsule: bool) -> _native.Kernel:
        label = f"kernel {step.kernel!r} on {step.node}"
        guarded_step = GuardedStep(label, step.plugin, is_capsule, _get_expected_outputs(step))
        return self._builder.build_guarded_kernel(guarded_step, implementation)

    def _convert_attribute(self, item: Any, step: Step, arrays: list[Any]) -> Any:
        """A part of a recipe as the native module takes it. Its arrays are added to `arrays`."""
        if isinstance(item, Recipe):
            return self._cache.get_or_build(item, functools.partial(self._build_kernel, item, step, arrays))
        if isinstance(item, Graph):
            return self.build_plan(step.bodies[item])
        if isinstance(item, np.ndarray):
            arrays.append(item)
        return (
            [self._convert_attribute(part, step, arrays) for part in item]
            if isinstance(item, Sequence) and not isinstance(item, str)
            else item
        )

    def _build_kernel(self, recipe: Recipe, step: Step, arrays: list[Any]) -> _native.Kernel:
        attrs = {name: self._convert_attribute(attr, step, arrays) for name, attr in recipe.attrs.items()}
        return self._builder.build_kernel(recipe.family, attrs, list(recipe.may_ignore))


def _format_label(step: Step) -> str:
    return f"{step.node} (kernel {step.kernel}, plugin {step.plugin})"


def _count_weight_bytes(part: Step | Value) -> int:
    values = [part] if isinstance(part, Value) else part.node.operands
    return sum(value.constant.nbytes for value in values if value.constant is not None)


def _get_expected_outputs(step: Step) -> list[Expected]:
    shapes = [value.shape or () if value else () for value in step.inputs]
    input_axes = {dim: (index, axis) for index, shape in enumerate(shapes) for axis, dim in enumerate(shape)}
    return [
        (
            None if value.dtype is None else value.dtype.name,
            None
            if value.shape is None
            else [dim if isinstance(dim, int) else input_axes.get(dim) for dim in value.shape],
        )
        for value in step.node.outputs
    ]
