"""A model's default program, with all else that a session needs to know about the model."""

import functools
import json
from collections.abc import Callable
from dataclasses import astuple, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from opweld.plugins.executors import Executor
from opweld.session.metadata import ModelMetadata
from opweld.session.signature import Signature
from opweld.session.timed import StepName, TimedProgram
from opweld.session.variants import SizeCheck, UnusedInputs

if TYPE_CHECKING:
    from opweld.session.report import Report


class CompiledModel:
    def __init__(
        self,
        program: TimedProgram,
        signature: Signature,
        metadata: ModelMetadata,
        unused_inputs: UnusedInputs,
        slow_steps: str,
        load_report: Callable[[], Report],
    ) -> None:
        self.program, self.signature, self.metadata = program, signature, metadata
        self.unused_inputs, self.slow_steps, self._load_report = unused_inputs, slow_steps, load_report

    @functools.cached_property
    def report(self) -> Report:
        return self._load_report()

    def export_state(self) -> dict[str, Any]:
        """Plain data for `restore`. Raises UncacheableError if the program has a step that cannot be cached."""
        program = self.program
        return {
            "program": program.export_state(),
            "input_names": program.input_names,
            "steps": program.steps,
            "size_check": program.size_check and program.size_check.export_state(),
            "signature": self.signature.export_state(),
            "metadata": astuple(replace(self.metadata, custom_metadata_map={})),
            "custom_metadata": list(self.metadata.custom_metadata_map.items()),  # its keys may be any strings
            "unused_inputs": self.unused_inputs.branches,
            "slow_steps": self.slow_steps,
            # As bytes, so that only `explain` pays for parsing it.
            "report": np.frombuffer(json.dumps(self.report.to_dict()).encode(), np.uint8),
        }

    @classmethod
    def restore(
        cls, state: dict[str, Any], executor: Executor, thread_count: int, *, enable_batching: bool
    ) -> CompiledModel:
        program = TimedProgram(
            executor.restore_program(state["program"], thread_count),
            state["input_names"],
            [StepName(*step) for step in state["steps"]],
            enable_batching=enable_batching,
        )
        program.size_check = state["size_check"] and SizeCheck.restore(state["size_check"])
        metadata = ModelMetadata(*state["metadata"])
        metadata.custom_metadata_map = dict(state["custom_metadata"])
        return cls(
            program,
            Signature.restore(state["signature"]),
            metadata,
            UnusedInputs(state["unused_inputs"]),
            state["slow_steps"],
            functools.partial(_parse_report, state["report"]),
        )


def _parse_report(text: Any) -> Report:
    from opweld.session import report  # noqa: PLC0415 - slow to import

    return report.Report.from_dict(json.loads(text.tobytes()))
