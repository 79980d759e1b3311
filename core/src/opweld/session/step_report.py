"""One step of a compiled model, as reports show it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepReport:
    node: str
    op: str
    kernel: str  # empty if no kernel accepts the node
    plugin: str
    native: bool
    post_ops: list[str]
    declined: dict[str, str]  # the refusal reason of each kernel with a higher priority
    variant: str = ""  # the algorithm that the kernel selected, once it is built

    @property
    def runner(self) -> str:
        """Such as "paired_fc (plain)"."""
        return f"{self.kernel} ({self.variant})" if self.variant else self.kernel

    @property
    def label(self) -> str:
        """Such as "FC + gelu_erf"."""
        return " + ".join([self.op, *self.post_ops])
