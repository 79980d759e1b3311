"""The three tree operators: type and shape inference, and a reference kernel for when the plugin `trees` is absent."""

from typing import Any

import numpy as np

from opweld import Array, Implementation, Node, Priority, RunError, kernel
from opweld_ml.common import (
    DOMAIN,
    POST_TRANSFORMS,
    WINITZKI_A,
    ZERO_THRESHOLD,
    convert_to_model_error,
    define_operator,
    infer_predictions,
    read_array,
    read_class_labels,
    read_enum,
)
from opweld_ml.reference_trees import read_trees

OP_NAMES = ENSEMBLE, REGRESSOR, CLASSIFIER = [f"{DOMAIN}TreeEnsemble{kind}" for kind in ("", "Regressor", "Classifier")]
AGGREGATES = {"AVERAGE": np.add, "SUM": np.add, "MIN": np.fmin, "MAX": np.fmax}  # in TreeEnsemble's enum order


def _read_target_count(node: Node) -> int:
    target_count: int = len(read_class_labels(node)) if node.op == CLASSIFIER else node.attrs.get("n_targets", 0)
    if target_count < 1:
        raise ValueError(f"n_targets must be at least 1; got {target_count}")
    return target_count


def _infer_outputs(node: Node) -> None:
    labels = read_class_labels(node) if node.op == CLASSIFIER else None
    dtype = node.input(0).dtype if node.op == ENSEMBLE else np.float32
    infer_predictions(node, _read_target_count(node), labels, dtype)


class _ReferenceEnsemble:
    def __init__(self, node: Node) -> None:
        self.trees, self.target_count, self.node_name = read_trees(node), _read_target_count(node), str(node)
        self.labels = read_class_labels(node) if node.op == CLASSIFIER else None
        self.dtype = node.outputs[-1].dtype
        self.has_f64_thresholds = np.asarray(node.attrs.get("nodes_values_as_tensor", 0)).dtype == np.float64
        self.aggregate = read_enum("aggregate_function", node.attrs.get("aggregate_function", "SUM"), tuple(AGGREGATES))
        self.transform = read_enum("post_transform", node.attrs["post_transform"], POST_TRANSFORMS)
        if self.target_count == 1 and self.transform.startswith("SOFTMAX"):
            self.transform = "NONE"
        base = read_array(node, "base_values", float)
        is_binary = self.labels is not None and self.target_count == 2
        if len(base) not in (0, self.target_count, int(is_binary)):
            raise ValueError(f"base_values has {len(base)} elements; expected {self.target_count}")
        self.base = np.pad(base, (0, self.target_count - len(base)))

        leaf_weights = [entry for leaf in self.trees.leaves.values() for entry in leaf]
        targets = {target for target, _ in leaf_weights}
        features = {branch.feature for branch in self.trees.branches.values()}
        feature_count = (node.input(0).shape or [None])[-1]
        limits = (
            ("target or class", targets, self.target_count),
            ("feature", features, feature_count if type(feature_count) is int else np.inf),
        )
        for kind, indices, limit in limits:
            for index in (index for index in indices if not 0 <= index < limit):
                raise ValueError(f"{kind} {index} is out of range; expected an index in [0, {limit})")
        self.min_feature_count = max(features, default=0) + 1
        # Two classes may share one score: a probability in a random forest, and a margin in boosted trees.
        is_forest = self.transform == "NONE" and all(weight >= 0 for _, weight in leaf_weights) and not len(base)
        self.decision_threshold = 0.5 if is_forest or self.transform == "PROBIT" else 0.0
        target = max(targets, default=0)
        is_shared = (target == 0 and len(base) < 2) or (self.decision_threshold and not len(base))
        self.shared_target = target if is_binary and len(targets) < 2 and is_shared else None

    def __call__(self, x: Array) -> Any:
        if x.ndim not in (1, 2) or x.shape[-1] < self.min_feature_count:
            raise RunError(
                f"{self.node_name}: the input must be a vector or a matrix with at least "
                f"{self.min_feature_count} features; got shape {list(x.shape)}"
            )
        features = x.astype(np.float32) if x.dtype.kind == "i" and not self.has_f64_thresholds else x
        with np.errstate(all="ignore"):
            scores = self._compute_raw_scores(np.atleast_2d(features).astype(np.float64)).astype(self.dtype or x.dtype)
            if self.shared_target is not None:
                shared = scores[:, self.shared_target]
                scores = np.stack([2 * self.decision_threshold - shared, shared], 1)
            outputs = _apply_post_transform(scores.astype(np.float64), self.transform).astype(scores.dtype)
        class_indices = (outputs if self.transform == "SOFTMAX_ZERO" else scores).argmax(1)
        return outputs if self.labels is None else (self.labels[class_indices], outputs)

    def _compute_raw_scores(self, x: Array) -> Any:
        combine = AGGREGATES[self.aggregate]
        scores = np.full((len(x), self.target_count), 0.0 if combine is np.add else np.nan)
        for rows, target, weight in self.trees.find_leaf_weights(x):
            scores[rows, target] = combine(scores[rows, target], weight)
        scores = scores if combine is np.add else np.where(np.isnan(scores), 0, scores)
        return scores / (max(len(self.trees.roots), 1) if self.aggregate == "AVERAGE" else 1) + self.base


def _apply_post_transform(scores: Array, transform: str) -> Any:
    if transform == "LOGISTIC":
        return 1 / (1 + np.exp(-scores))
    if transform == "PROBIT":
        log = np.log(4 * scores * (1 - scores))
        half_sum = 2 / (np.pi * WINITZKI_A) + log / 2
        return np.sign(scores - 0.5) * np.sqrt(2 * (np.sqrt(half_sum**2 - log / WINITZKI_A) - half_sum))
    if transform == "NONE":
        return scores
    exponentials = np.exp(scores - scores.max(1, keepdims=True))
    exponentials = exponentials * (np.abs(scores) > ZERO_THRESHOLD) if transform == "SOFTMAX_ZERO" else exponentials
    return exponentials / exponentials.sum(1, keepdims=True)


@kernel(*OP_NAMES, priority=Priority.PYTHON, name="plain_walk")
def prepare_reference_trees(node: Node) -> Implementation:
    with convert_to_model_error(node):
        return _ReferenceEnsemble(node)


OPERATORS = [define_operator(name, _infer_outputs) for name in OP_NAMES]
