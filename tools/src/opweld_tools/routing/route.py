"""A route and its decisions. This module does not import onnxruntime."""

from collections.abc import Callable
from typing import NamedTuple

from opweld import SessionOptions

OPWELD, ONNXRUNTIME = "opweld", "onnxruntime"

active_routes: dict[Route, Callable[..., object]] = {}  # each with its session factory; the last one applies


class Decision(NamedTuple):
    model: str  # its path, or the size and checksum of its bytes
    engine: str  # "opweld" or "onnxruntime"
    reason: str


class Route:
    """Active until `undo()`, or the end of a `with` block.

    `sessions` counts the sessions that opweld got. `decisions` tells which engine got each model, and why.
    """

    def __init__(self, options: SessionOptions, is_inherited: bool = False) -> None:
        self.options = options
        self.is_inherited = is_inherited  # by spawn and forkserver workers
        self.sessions = 0
        self.decisions: list[Decision] = []

    def record_decision(self, decision: Decision) -> None:
        self.sessions += decision.engine == OPWELD
        if decision not in self.decisions:
            self.decisions.append(decision)

    def undo(self) -> None:
        active_routes.pop(self, None)

    def __enter__(self) -> Route:
        return self

    def __exit__(self, *_error: object) -> None:
        self.undo()

    def __str__(self) -> str:
        return "\n".join(f"{model}: {engine}, as {reason}" for model, engine, reason in self.decisions)

    def __repr__(self) -> str:
        return f"Route(sessions={self.sessions}, decisions={self.decisions})"
