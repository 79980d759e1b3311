"""Linear models, decomposed into standard operators: scores = transform(x @ coefficients.T + intercepts)."""

from opweld import Array, Builder, Node, Value
from opweld_ml.common import (
    DOMAIN,
    apply_post_transform,
    define_operator,
    gather_labels,
    get_numeric_input,
    read_array,
    read_class_labels,
    to_float32,
    to_matrix,
)


def compute_raw_scores(op: Builder, node: Node, score_count: int, intercepts: Array) -> Value:
    x, coefficients = to_matrix(op, to_float32(op, get_numeric_input(node))), read_array(node, "coefficients")
    has_whole_rows = score_count > 0 and len(coefficients) and len(coefficients) % score_count == 0
    if not has_whole_rows or len(intercepts) not in (0, score_count):
        raise ValueError(
            f"expected 1 row of coefficients and 1 intercept for each of {score_count} scores; "
            f"got {len(coefficients)} coefficients and {len(intercepts)} intercepts"
        )
    weights = coefficients.reshape(score_count, -1).T.copy()
    if x.shape and isinstance(x.shape[-1], int) and x.shape[-1] != len(weights):
        raise ValueError(f"coefficients requires an input of {len(weights)} features; got {x.shape[-1]}")
    scores = op.MatMul(x, weights)
    return op.Add(scores, intercepts) if len(intercepts) else scores


def compute_predictions(op: Builder, scores: Value, score_count: int, labels: Array, transform: str) -> list[Value]:
    """Returns the labels and the transformed scores. If two classes share one score, it is the second class's."""
    if (score_count, len(labels)) == (1, 2):
        scores = op.Concat(op.Sub(1.0, scores) if transform == "PROBIT" else op.Neg(scores), scores, axis=1)
    elif score_count != len(labels):
        raise ValueError(f"expected 1 score per class; got {score_count} scores for {len(labels)} classes")
    outputs = apply_post_transform(op, scores, transform)
    # SOFTMAX_ZERO alone changes the order of the scores.
    class_indices = op.ArgMax(outputs if transform == "SOFTMAX_ZERO" else scores, axis=1, keepdims=0)
    return [gather_labels(op, class_indices, labels), outputs]


def transform_targets(op: Builder, scores: Value, target_count: int, transform: str) -> Value:
    """Applies a regressor's post_transform, except the softmax of one target, which would be the constant 1."""
    is_omitted = target_count == 1 and transform.startswith("SOFTMAX")
    return scores if is_omitted else apply_post_transform(op, scores, transform)


def decompose_regressor(op: Builder, node: Node) -> Value:
    score_count, transform = node.attrs["targets"], node.attrs["post_transform"]
    scores = compute_raw_scores(op, node, score_count, read_array(node, "intercepts"))
    return transform_targets(op, scores, score_count, transform)


def decompose_classifier(op: Builder, node: Node) -> list[Value]:
    labels, intercepts = read_class_labels(node), read_array(node, "intercepts")
    score_count = len(intercepts) or len(labels)
    scores = compute_raw_scores(op, node, score_count, intercepts)
    return compute_predictions(op, scores, score_count, labels, node.attrs["post_transform"])


OPERATORS = [
    define_operator(f"{DOMAIN}LinearClassifier", definition=decompose_classifier),
    define_operator(f"{DOMAIN}LinearRegressor", definition=decompose_regressor),
]
