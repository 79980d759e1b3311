"""The passes and steps of a compiled model: the result of `explain`."""

from dataclasses import asdict, dataclass, field
from typing import Any

from opweld.rewrite.records import PassReport, Refusal, Rewrite
from opweld.session.step_report import StepReport


@dataclass
class Report:
    nodes_before: int = 0
    passes: list[PassReport] = field(default_factory=list)
    steps: list[StepReport] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return {
            "nodes_before": self.nodes_before,
            "passes": [asdict(item) | {"applied": item.applied} for item in self.passes],
            "steps": [asdict(step) for step in self.steps],
        }

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Report:
        """The inverse of `to_dict`."""
        passes = [
            PassReport(
                item["name"],
                item["plugin"],
                item["seconds"],
                [Rewrite(**rewrite) for rewrite in item["rewrites"]],
                [Refusal(**refusal) for refusal in item["declined"]],
            )
            for item in fields["passes"]
        ]
        return cls(fields["nodes_before"], passes, [StepReport(**step) for step in fields["steps"]])

    def format(self, *, timings: bool = False, everything: bool = False) -> str:
        """With `everything`, each pass, rewrite, refusal and step is listed, including refusals about the CPU."""
        from opweld.session.report_text import format_report  # noqa: PLC0415 - imports onnx

        return format_report(self, timings=timings, everything=everything)

    def __str__(self) -> str:
        return self.format()
