"""A compiled program that can report the duration of each step."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from opweld.session.variants import SizeCheck

if TYPE_CHECKING:
    from opweld.plugins.kernels import Step


class StepName(NamedTuple):
    node: str
    op: str  # with its post-ops, such as "FC + gelu_erf"
    kernel: str
    plugin: str
    variant: str = ""

    @classmethod
    def from_step(cls, step: Step) -> StepName:
        post_ops = [item.kind for item in step.node.attrs.get("post_ops", ())]
        return cls(step.node.name, " + ".join([step.node.op, *post_ops]), step.kernel, step.plugin, step.variant)


class TimedProgram:
    """An executor's program. An If or a Loop is one step, whose time includes its bodies'."""

    def __init__(
        self, program: Any, input_names: list[str], steps: Sequence[StepName], *, enable_batching: bool
    ) -> None:
        if enable_batching:
            program.enable_batching()
        self.input_names, self.steps = input_names, steps
        self.size_check: SizeCheck | None = None
        self.run = program.run
        self.run_timed = program.run_timed
        self.run_profiled = program.run_profiled
        self.is_batching_requests = program.is_batching_requests
        self.count_merged_requests = program.count_merged_requests
        self.export_state = program.export_state
        self.trim_memory_after_load = program.trim_memory_after_load
