"""Estimates the activation memory of a request."""

import math

from opweld import Schedule, Value

MAX_ESTIMATE_BYTES = 1 << 62


def estimate_request_bytes(schedule: Schedule) -> int:
    """The approximate peak size of the live step outputs, with each symbolic dimension taken as 1."""
    last_consumers = {value: step for step in schedule.steps for value in step.inputs}
    for value in schedule.outputs:
        last_consumers.pop(value, None)
    live: dict[Value, int] = {}
    total = peak = 0
    for step in schedule.steps:
        freed = [live.pop(value) for value in step.inputs if value in live and last_consumers.get(value) is step]
        allocated = {value: _estimate_value_bytes(value) for value in step.node.outputs}
        live |= allocated
        total += sum(allocated.values())
        # An output of the same size as an input that dies here is usually a view of it, or is computed in place.
        peak = max(peak, total - sum(set(freed).intersection(allocated.values())))
        total -= sum(freed)
    return min(peak, MAX_ESTIMATE_BYTES)


def _estimate_value_bytes(value: Value) -> int:
    if value.shape is None or value.dtype is None:
        return 0
    return value.dtype.itemsize * math.prod(max(size, 0) for size in value.shape if isinstance(size, int))
