"""A profile, and its steps summed by kind."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from opweld.tooling import create_chrome_trace

ROUNDING_FRACTION = 1e-9


@dataclass(frozen=True)
class StepTime:
    """One step, or the sum of `count` similar steps."""

    node: str
    op: str
    kernel: str
    plugin: str
    seconds: float
    shapes: str
    flops: int | None
    count: int = 1
    variant: str = ""  # the algorithm that the kernel selected, if it has several
    children: tuple[StepTime, ...] = ()  # the steps of its bodies, or the parts of a fused operator

    @property
    def runner(self) -> str:
        return f"{self.kernel} ({self.variant})" if self.variant else self.kernel

    @property
    def gflops(self) -> float | None:
        """Per second; None for a step without matmuls or convolutions."""
        return self.flops / self.seconds / 1e9 if self.flops and self.seconds else None

    def scale_time(self, factor: float) -> StepTime:
        children = tuple(child.scale_time(factor) for child in self.children)
        return replace(self, seconds=self.seconds * factor, children=children)

    def iter_leaves(self) -> Iterator[StepTime]:
        """Yields steps without children. The time that the children leave over is a step of this operator."""
        for child in self.children:
            yield from child.iter_leaves()
        own_seconds = self.seconds - sum(child.seconds for child in self.children)
        if not self.children:
            yield self
        elif own_seconds > self.seconds * ROUNDING_FRACTION:
            yield replace(self, seconds=own_seconds, flops=0, children=())

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "count"}
        return fields | {"gflops": self.gflops, "children": [child.to_dict() for child in self.children]}


@dataclass(frozen=True)
class Profile:
    steps: list[StepTime]
    runs: int
    output_shapes: Sequence[Sequence[Sequence[int]]] = ()  # of each step

    @property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    @property
    def leaves(self) -> list[StepTime]:
        """The innermost steps, whose times add up to `seconds`."""
        return [leaf for step in self.steps for leaf in step.iter_leaves()]

    def by_kernel(self) -> list[StepTime]:
        """Sums over the leaves of one operator and kernel, whatever their post-ops; slowest first."""
        return _sum_by_key(
            [((step.op.partition(" + ")[0], step.runner, step.plugin, ""), step) for step in self.leaves]
        )

    def by_shape(self) -> list[StepTime]:
        """Sums over the leaves that do the same work, as the layers of a model do; slowest first."""
        return _sum_by_key([((step.op, step.runner, step.plugin, step.shapes), step) for step in self.leaves])

    def to_dict(self) -> dict[str, Any]:
        return {"runs": self.runs, "seconds": self.seconds, "steps": [step.to_dict() for step in self.steps]}

    def chrome_trace(self) -> list[dict[str, Any]]:
        """The events of one run in which each leaf takes its median time."""
        leaves = self.leaves
        events = create_chrome_trace(
            [(s.node, s.op, s.kernel, s.plugin, s.variant) for s in leaves], [s.seconds for s in leaves]
        )
        for event, step in zip(events[1:], leaves, strict=True):
            event["args"] |= {"shapes": step.shapes, "gflops": step.gflops}
        return events


def _sum_by_key(keyed: Sequence[tuple[tuple[str, str, str, str], StepTime]]) -> list[StepTime]:
    groups: dict[tuple[str, str, str, str], list[StepTime]] = {}
    for key, step in keyed:
        groups.setdefault(key, []).append(step)
    sums = []
    for (op, _, _, shapes), steps in groups.items():
        flop_counts = [step.flops for step in steps if step.flops is not None]
        flops = sum(flop_counts) if len(flop_counts) == len(steps) else None
        seconds = sum(step.seconds for step in steps)
        sums.append(replace(steps[0], op=op, seconds=seconds, shapes=shapes, flops=flops, count=len(steps)))
    return sorted(sums, key=lambda item: -item.seconds)
