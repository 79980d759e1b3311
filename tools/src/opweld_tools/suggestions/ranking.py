"""Groups equal sequences across models, and ranks the groups."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from opweld_tools.profiling import StepTime
from opweld_tools.suggestions.patterns import PatternSource


@dataclass(frozen=True)
class Occurrence:
    pattern: PatternSource
    steps: dict[int, StepTime]  # by index in the schedule
    saving_seconds: float
    saving_fraction: float  # of the model's time


@dataclass(frozen=True)
class ModelSaving:
    """The sums over one model's occurrences. `node` and `shapes` are those of the one that saves most."""

    model: str
    count: int
    steps_ms: float
    saving_ms: float
    saving_fraction: float
    node: str
    shapes: str


@dataclass(frozen=True)
class Suggestion:
    steps: list[str]
    pattern: str
    stage: str
    after: list[str]
    before: list[str]
    models: list[ModelSaving]


type _Group = list[tuple[str, Occurrence]]  # each occurrence with its model


def rank_suggestions(occurrences: Mapping[str, Sequence[Occurrence]], limit: int) -> list[Suggestion]:
    """Ranks by the sum of the fractions saved, so that a slow model does not outweigh the others.

    Each step counts towards one suggestion only, so the savings add up.
    """
    groups: dict[Hashable, _Group] = defaultdict(list)
    for model, items in occurrences.items():
        for item in items:
            groups[item.pattern.code, item.pattern.stage, item.pattern.before].append((model, item))
    used_steps: set[tuple[str, int]] = set()
    suggestions: list[Suggestion] = []
    # The keys are upper bounds: a group's score only falls as other groups take its steps.
    heap = [(-_compute_score(group), index, group) for index, group in enumerate(groups.values())]
    heapq.heapify(heap)
    while heap and len(suggestions) < limit:
        _, index, group = heapq.heappop(heap)
        selected, steps = _select_disjoint(group, used_steps)
        if heap and (key := -_compute_score(selected)) > heap[0][0]:
            heapq.heappush(heap, (key, index, group))
        elif selected:
            used_steps |= steps
            suggestions.append(_create_suggestion(selected))
    return suggestions


def _compute_score(group: _Group) -> float:
    return sum(item.saving_fraction for _, item in group)


def _select_disjoint(group: _Group, used_steps: set[tuple[str, int]]) -> tuple[_Group, set[tuple[str, int]]]:
    """Returns the occurrences that overlap neither `used_steps` nor each other, best first, and their steps."""
    selected, selected_steps = [], set[tuple[str, int]]()
    for model, item in sorted(group, key=lambda pair: -pair[1].saving_fraction):
        steps = {(model, index) for index in item.steps}
        if steps.isdisjoint(used_steps) and steps.isdisjoint(selected_steps):
            selected.append((model, item))
            selected_steps |= steps
    return selected, selected_steps


def _create_suggestion(group: _Group) -> Suggestion:
    by_model: dict[str, list[Occurrence]] = defaultdict(list)
    for model, item in group:
        by_model[model].append(item)
    savings = [_sum_occurrences(model, items) for model, items in by_model.items()]
    best = group[0][1]
    return Suggestion(
        [step.op for step in best.steps.values()],
        best.pattern.code,
        best.pattern.stage,
        sorted({name for _, item in group for name in item.pattern.after}),
        list(best.pattern.before),
        sorted(savings, key=lambda item: -item.saving_fraction),
    )


def _sum_occurrences(model: str, items: Sequence[Occurrence]) -> ModelSaving:
    *_, root = items[0].steps.values()
    return ModelSaving(
        model,
        len(items),
        sum(step.seconds for item in items for step in item.steps.values()) * 1e3,
        sum(item.saving_seconds for item in items) * 1e3,
        sum(item.saving_fraction for item in items),
        root.node,
        root.shapes,
    )
