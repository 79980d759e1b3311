"""Passes, and the order in which they run."""

import graphlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from opweld.errors import OptionError, format_unknown_name
from opweld.rewrite.context import Context
from opweld.rewrite.rules import Rule, apply_rules

STAGES = (
    "import",  # other domains and element types become standard operators
    "simplify",  # one canonical form for each computation
    "fuse",  # patterns over standard operators
    "combine",  # matmuls and convolutions absorb adjacent operators
    "schedule",  # work is dropped or merged across the graph; from here on nothing is saved to files
    "lower",  # choices for this machine and this precision
    "finish",  # fusions of the remaining nodes
)
# Positions within a stage, in order.
PHASES = {
    "import": ("operators", "element_types"),
    "simplify": ("canonicalize", "recognize"),
    "combine": ("epilogue", "remainder"),
    "lower": ("algorithm", "precision"),
    "finish": ("reassociate", "merge", "layout", "algorithm", "chain"),
}


@dataclass(frozen=True)
class Pass:
    """A list of rules, or a function that takes a `Context`.

    `after` and `before` name passes, which need not be installed. `config` holds the settings that a pass
    set may change, with their defaults. A pass is skipped unless the plugins and passes in `needs` are enabled.
    A pass with a `precision` is enabled, along with its `needs`, when the session's option has that value.
    A pass with a `phase` runs after the passes of its stage's earlier phases, unless `after` or `before` prevents it.
    """

    name: str
    body: Sequence[Rule] | Callable[[Context], None]
    stage: str = "fuse"
    after: Sequence[str] = ()
    before: Sequence[str] = ()
    config: Mapping[str, Any] = field(default_factory=dict)
    needs: Sequence[str] = ()
    precision: str | None = None
    phase: str | None = None

    def __post_init__(self) -> None:
        if self.stage not in STAGES:
            raise ValueError(format_unknown_name("stage", self.stage, STAGES))
        if self.phase is not None and self.phase not in (phases := PHASES.get(self.stage, ())):
            raise ValueError(f"unknown phase {self.phase!r} of stage {self.stage!r}; expected None or one of {phases}")
        for names in (self.after, self.before, self.needs):
            if isinstance(names, str):
                raise TypeError(f"`after`, `before` and `needs` must be lists of names; got the string {names!r}")

    @property
    def rules(self) -> Sequence[Rule]:
        return () if callable(self.body) else self.body

    def run(self, context: Context) -> None:
        if callable(self.body):
            self.body(context)
        else:
            apply_rules(self.body, context)


class OrderError(OptionError):
    """The ordering constraints between the passes `names` cannot be satisfied."""

    def __init__(self, message: str, names: Collection[str] = ()) -> None:
        super().__init__(message)
        self.names = frozenset(names)


def order_passes(
    passes: Iterable[tuple[str, Pass]], chains: Iterable[Sequence[str]] = (), preferred: Collection[str] = ()
) -> list[tuple[str, Pass]]:
    """Sort passes, each given with its plugin.

    The keys are the stage, the explicit constraints and `chains`, the phase, membership in `preferred`, and the name.
    """
    by_name = {item.name: (plugin, item) for plugin, item in passes}
    edges = [(earlier, name) for name, (_, item) in by_name.items() for earlier in item.after]
    edges += [(name, later) for name, (_, item) in by_name.items() for later in item.before]
    edges += [(a, b) for chain in chains for index, a in enumerate(chain) for b in chain[index + 1 :]]
    stages = {name: STAGES.index(item.stage) for name, (_, item) in by_name.items()}
    pending_phases = {item.name: PHASES[item.stage].index(item.phase) for _, item in by_name.values() if item.phase}

    def describe_pass(name: str) -> str:
        return f"{name!r} (plugin {by_name[name][0]!r}, stage {by_name[name][1].stage})"

    def get_sort_key(name: str) -> tuple[int, int, bool, str]:
        """A pass that waits for an earlier phase sorts last, so a phase never causes a cycle."""
        phase = pending_phases.get(name, 0)
        is_blocked = any(stages[other] == stages[name] and pending_phases[other] < phase for other in pending_phases)
        return stages[name], phase if is_blocked else 0, name not in preferred, name

    sorter = graphlib.TopologicalSorter({name: list[str]() for name in sorted(by_name)})
    for earlier, later in sorted(edges):
        if earlier in by_name and later in by_name:
            if stages[earlier] > stages[later]:
                raise OrderError(
                    f"{describe_pass(earlier)} cannot run before {describe_pass(later)}: its stage is later",
                    (earlier, later),
                )
            sorter.add(later, earlier)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " before ".join(map(describe_pass, error.args[1]))
        raise OrderError(f"the order of passes has a cycle: {cycle}", error.args[1]) from None
    ordered, ready = [], list[str]()
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=get_sort_key)
        name = ready.pop(0)
        ordered.append(by_name[name])
        pending_phases.pop(name, None)
        sorter.done(name)
    return ordered
