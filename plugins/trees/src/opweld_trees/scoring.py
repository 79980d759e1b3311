"""Maps a row's sums to its scores and label. docs/tabular.md lists the cases that ONNX leaves open."""

from typing import NamedTuple

import numpy as np

from opweld import Array
from opweld_trees.attributes import AGGREGATES, Attributes, Weights, read_array, read_enum

POST_TRANSFORMS = ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT")  # indexed by TreeEnsemble's enum values


class SharedScore(NamedTuple):
    """Two classes may share one score `s`. Their scores are then `[2 * threshold - s, s]`."""

    target: int = -1
    threshold: float = 0.0


class Scoring(NamedTuple):
    scale: float
    base: Array
    transform: int
    shared: SharedScore
    labels: Array


def read_scoring(attrs: Attributes, weights: Weights, tree_count: int) -> Scoring:
    count, labels = weights.target_count, read_array(attrs, "classlabels_int64s", np.int64)
    base = read_array(attrs, "base_values", np.float64)
    if len(base) not in (0, count) and (len(base), len(labels)) != (1, 2):
        raise ValueError(f"base_values has {len(base)} elements; expected {count}")
    shared = SharedScore()
    transform = POST_TRANSFORMS[read_enum("post_transform", attrs["post_transform"], POST_TRANSFORMS)]
    if len(labels) == 2 and np.ptp(weights.targets if weights.targets.size else 0) == 0:
        target = int(weights.targets.max(initial=0))
        # A random forest sums probabilities. Boosted trees sum a margin, even if no weight is negative.
        is_forest = transform == "NONE" and (weights.values >= 0).all() and not len(base)
        is_probability = is_forest or transform == "PROBIT"
        if (target == 0 and len(base) < 2) or (is_probability and not len(base)):
            shared = SharedScore(target, 0.5 if is_probability else 0.0)
    if count == 1 and transform.startswith("SOFTMAX"):
        transform = "NONE"
    scale = 1 / max(tree_count, 1) if AGGREGATES[weights.aggregate] == "AVERAGE" else 1.0
    return Scoring(scale, np.pad(base, (0, count - len(base))), POST_TRANSFORMS.index(transform), shared, labels)
