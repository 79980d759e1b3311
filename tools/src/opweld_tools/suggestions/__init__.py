"""Finds the recurring sequences of steps that a fusion would speed up most."""

from collections.abc import Mapping
from typing import Any

from opweld import SessionOptions
from opweld.tooling import Compilation, ModelLike
from opweld_tools.profiling import profile_compilation
from opweld_tools.suggestions.patterns import GraphHistory
from opweld_tools.suggestions.ranking import Occurrence, Suggestion, rank_suggestions
from opweld_tools.suggestions.sequences import collect_step_costs, estimate_saving, iter_sequences

__all__ = ["Occurrence", "Suggestion", "find_occurrences", "rank_suggestions"]


def find_occurrences(
    model: ModelLike, feeds: Mapping[str, Any], options: SessionOptions, seconds: float, runs: int | None = None
) -> tuple[float, list[Occurrence]]:
    """Profiles `model`. Returns the time of one request, and every fusible sequence, including overlapping ones."""
    compilation = Compilation(model, options, feeds)
    history = GraphHistory(compilation)
    profile = profile_compilation(compilation, seconds, runs, history.record_pass)
    costs = collect_step_costs(compilation, profile)
    occurrences = []
    for nodes in iter_sequences(costs):
        saving = estimate_saving(nodes, costs)
        if saving > 0 and (pattern := history.find_pattern(nodes)):
            steps = {costs[node].index: costs[node].step for node in nodes}
            occurrences.append(Occurrence(pattern, steps, saving, saving / profile.seconds))
    return profile.seconds, occurrences
