"""Validates an ensemble and builds its native kernel. A cache hit imports only this part of the plugin."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import opweld
from opweld_trees.attributes import AGGREGATES, LEAF, MAX_COLUMNS, MEMBER, Nodes, Weights, check_range
from opweld_trees.scoring import POST_TRANSFORMS, Scoring, SharedScore


def build_capsule(label: str, records: Sequence[Any], *, has_f64_input: bool, has_f64_scores: bool) -> object:
    """`records` are the fields of `Nodes`, `Weights` and `Scoring`. They may come from a cache entry."""
    from opweld_trees import _kernel  # noqa: PLC0415 (few models need it)

    nodes, weights, scoring = Nodes(*records[0]), Weights(*records[1]), Scoring(*records[2])
    scoring = scoring._replace(shared=SharedScore(*scoring.shared))
    try:
        _check_nodes(nodes, weights.leaf_count)
        _check_scores(weights, scoring)
        return _kernel.make_kernel(nodes, weights, scoring, has_f64_input, has_f64_scores)
    except (ValueError, TypeError) as error:
        raise opweld.ModelError(f"{label} is malformed: {error}") from None


def _check_nodes(nodes: Nodes, leaf_count: int) -> None:
    _check_indices([nodes.roots, nodes.if_true, nodes.if_false, nodes.features, nodes.modes])
    _check_equal_sizes(nodes[1:-1])
    for children in nodes.roots, nodes.if_true, nodes.if_false:
        check_range(children.astype(np.int64) + leaf_count, leaf_count + nodes.modes.size, "child plus leaf count")
    check_range(nodes.features, MAX_COLUMNS, "feature")
    check_range(nodes.modes, LEAF, "branch mode")
    if (set_count := np.isnan(nodes.members).sum()) < (expected := (nodes.modes == MEMBER).sum()):
        raise ValueError(f"expected {expected} sets of members; got {set_count}")


def _check_scores(weights: Weights, scoring: Scoring) -> None:
    _check_indices([weights.leaves, weights.targets])
    _check_equal_sizes([weights.leaves, weights.targets, weights.values])
    count = weights.target_count
    check_range(weights.leaves, weights.leaf_count, "leaf")
    check_range(weights.targets, count, "target or class")
    if not count or scoring.base.size != count or scoring.labels.size not in (0, count):
        raise ValueError(f"expected {count} base values and labels; got {scoring.base.size} and {scoring.labels.size}")
    if scoring.shared.target not in ((-1, 0, 1) if count == 2 else (-1,)):
        raise ValueError(f"expected a shared score only for 2 classes; got target {scoring.shared.target} of {count}")
    check_range(np.array([weights.aggregate]), len(AGGREGATES), "aggregate function")
    check_range(np.array([scoring.transform]), len(POST_TRANSFORMS), "post transform")


def _check_indices(arrays: Sequence[opweld.Array]) -> None:
    if any(array.dtype.kind not in "iu" for array in arrays):
        raise TypeError(f"expected indices of integer types; got {[array.dtype.name for array in arrays]}")


def _check_equal_sizes(arrays: Sequence[opweld.Array]) -> None:
    if len(sizes := {array.size for array in arrays}) > 1:
        raise ValueError(f"expected arrays of equal sizes; got {sorted(sizes)}")
