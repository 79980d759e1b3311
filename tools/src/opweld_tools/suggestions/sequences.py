"""Enumerates the fusible sequences of steps, and estimates what fusing each would save."""

import functools
import itertools
import math
import timeit
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from opweld import Node
from opweld.tooling import Compilation
from opweld_tools.profiling import Profile, StepTime

MAX_SEQUENCE_LENGTH = 8
MAX_SEQUENCES_PER_ROOT = 64  # a Concat of many branches has exponentially many
MAX_STEP_OVERHEAD_SECONDS = 1e-6
MAX_VIEW_COPY_RATIO = 0.2  # a step that takes less than this fraction of a copy of its output has not written it
LAYOUT_OPS = ("Expand", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")
MIN_PROBE_BYTES, MAX_PROBE_BYTES, PROBE_COUNT = 2**16, 2**26, 5


@dataclass(frozen=True)
class StepCost:
    index: int  # in the schedule
    step: StepTime
    copy_seconds: float  # to store the first output and load it again
    overhead_seconds: float  # to dispatch any step

    @property
    def is_view(self) -> bool:
        """A layout operator either copies or is a view, so any time below that of a copy means a view."""
        return self.step.seconds < self.copy_seconds * (1 if self.step.op in LAYOUT_OPS else MAX_VIEW_COPY_RATIO)


def collect_step_costs(compilation: Compilation, profile: Profile) -> dict[Node, StepCost]:
    """Omits control flow, shape arithmetic and steps that return no tensor."""
    overhead_seconds = min([MAX_STEP_OVERHEAD_SECONDS, *(step.seconds for step in profile.steps)])
    costs = {}
    for index, (step, shapes) in enumerate(zip(compilation.schedule.steps, profile.output_shapes, strict=True)):
        output = step.node.output
        if shapes and output.dtype is not None and output.items is None and not step.bodies:
            copy_seconds = estimate_copy_seconds(math.prod(shapes[0]) * output.dtype.itemsize)
            costs[step.node] = StepCost(
                index, profile.steps[index], copy_seconds / compilation.thread_count, overhead_seconds
            )
    return costs


def estimate_copy_seconds(byte_count: int) -> float:
    """Scales a measured copy of a similar size, which therefore fits the same cache level."""
    probe_bytes = min(max(1 << byte_count.bit_length() >> 1, MIN_PROBE_BYTES), MAX_PROBE_BYTES)
    return _measure_copy_seconds(probe_bytes) * byte_count / probe_bytes


@functools.cache
def _measure_copy_seconds(byte_count: int) -> float:
    source, target = np.ones((2, byte_count), np.uint8)
    return min(timeit.repeat(lambda: np.copyto(target, source), number=1, repeat=PROBE_COUNT))


def iter_sequences(costs: Mapping[Node, StepCost]) -> Iterator[list[Node]]:
    """Yields, in execution order, each connected set of steps in which only the last has outside consumers."""
    for root, cost in costs.items():
        if not cost.is_view:
            for members in itertools.islice(_iter_extensions(root, costs), MAX_SEQUENCES_PER_ROOT):
                # A view of an outside tensor removes no pass over memory.
                if all(not costs[node].is_view or node.input(0).producer in members for node in members):
                    yield sorted(members, key=lambda node: costs[node].index)


def _iter_extensions(root: Node, costs: Mapping[Node, StepCost]) -> Iterator[frozenset[Node]]:
    """Adds producers breadth-first. One matmul or convolution may join, with either a prologue or an epilogue."""
    queue = [frozenset([root])]
    for members in queue:
        has_matmul = any(costs[node].step.flops for node in members)
        consumers = [node for node in members if node is root or not costs[node].step.flops]
        producers = {value.producer for node in consumers for value in node.operands if value.producer}
        for producer in sorted((producers - members) & costs.keys(), key=lambda node: costs[node].index):
            extended = members | {producer}
            if (
                len(extended) <= MAX_SEQUENCE_LENGTH
                and not (has_matmul and costs[producer].step.flops)
                and _is_consumed_only_by(producer, members)
                and extended not in queue
            ):
                queue.append(extended)
                yield extended


def _is_consumed_only_by(producer: Node, consumers: frozenset[Node]) -> bool:
    uses_other_output = any(producer.is_output_used(index) for index in range(1, len(producer.outputs)))
    return not uses_other_output and not producer.output.is_output and consumers.issuperset(producer.output.users)


def estimate_saving(nodes: Sequence[Node], costs: Mapping[Node, StepCost]) -> float:
    """Returns the seconds of the stores, loads and dispatches that disappear. All arithmetic is assumed to remain."""
    saving = 0.0
    for node in nodes[:-1]:
        access_count = 0 if costs[node].is_view else 1 + len(node.output.users)  # a copy is two accesses
        saving += costs[node].overhead_seconds + costs[node].copy_seconds * access_count / 2
    step_seconds = [costs[node].step.seconds for node in nodes]
    return min(saving, sum(step_seconds) - max(step_seconds))  # the fused step is no faster than its slowest part
