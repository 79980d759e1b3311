"""Support vector machines. The kernel takes float32, and outputs raw scores and integer labels."""

import functools

import numpy as np

import opweld_native as native
from opweld import Builder, Implementation, Node, Value, kernel, require
from opweld_ml import linear
from opweld_ml.common import (
    DOMAIN,
    apply_post_transform,
    convert_to_model_error,
    define_operator,
    gather_labels,
    infer_predictions,
    read_array,
    read_class_labels,
    read_enum,
    to_float32,
)

CLASSIFIER, REGRESSOR = f"{DOMAIN}SVMClassifier", f"{DOMAIN}SVMRegressor"
KERNEL_TYPES = ("LINEAR", "POLY", "RBF", "SIGMOID")


def _read_vector_counts(node: Node) -> list[int]:
    """Returns the support vector count per class. A regressor counts as two classes, the second with no vectors."""
    return [node.attrs["n_supports"], 0] if node.op == REGRESSOR else list(node.attrs.get("vectors_per_class", ()))


def _infer_outputs(node: Node) -> None:
    if node.op == REGRESSOR:
        return infer_predictions(node, 1)
    labels = read_class_labels(node)
    has_pair_scores = len(labels) > 2 and any(_read_vector_counts(node)) and not len(node.attrs.get("prob_a", ()))
    return infer_predictions(node, len(labels) * (len(labels) - 1) // 2 if has_pair_scores else len(labels), labels)


def _is_lowered(node: Node) -> bool:
    is_raw = node.attrs["post_transform"] == "NONE" and node.output.dtype != "object"
    return node.input(0).dtype == "float32" and is_raw


def lower_svm(op: Builder, node: Node) -> list[Value] | None:
    """Rewrites `node` to the form that the kernel supports. Returns None if it already has that form."""
    x, transform = node.input(0), node.attrs["post_transform"]
    with convert_to_model_error(node):
        if not any(_read_vector_counts(node)):
            return _decompose_linear_svm(op, node)
        if _is_lowered(node):
            return None
        if node.op == REGRESSOR:
            scores = op.like(node, [to_float32(op, x)], post_transform="NONE").output
            return [linear.transform_targets(op, scores, 1, transform)]
        labels = read_class_labels(node)
        index_labels = {"classlabels_strings": None, "classlabels_ints": list(range(len(labels)))}
        class_indices, scores = op.like(node, [to_float32(op, x)], post_transform="NONE", **index_labels).outputs
        if len(labels) == 2 and transform != "NONE" and not len(node.attrs.get("prob_a", ())):
            scores = op.Neg(scores)  # the raw scores are [-d, d], and a decision d > 0 votes for the first class
        return [gather_labels(op, class_indices, labels), apply_post_transform(op, scores, transform)]


def _decompose_linear_svm(op: Builder, node: Node) -> list[Value]:
    """A linear model, whose intercepts all equal `rho`."""
    for name in "support_vectors", "prob_a", "prob_b":
        read_array(node, name, count=0)
    rho = np.unique(read_array(node, "rho"))
    if len(rho) > 1 or node.attrs["kernel_type"] != "LINEAR":
        raise ValueError(
            "without support vectors, kernel_type must be LINEAR and rho one value; "
            f"got {node.attrs['kernel_type']} and {rho.tolist()}"
        )
    if node.op == REGRESSOR:
        scores = linear.compute_raw_scores(op, node, 1, rho)
        scores = op.Where(op.Greater(scores, 0.0), 1.0, -1.0) if node.attrs["one_class"] else scores
        return [linear.transform_targets(op, scores, 1, node.attrs["post_transform"])]
    labels = read_class_labels(node)
    scores = linear.compute_raw_scores(op, node, len(labels), rho.repeat(len(labels)))
    return linear.compute_predictions(op, scores, len(labels), labels, node.attrs["post_transform"])


@kernel(CLASSIFIER, REGRESSOR, name="svm")
def prepare_svm(node: Node) -> Implementation:
    require(_is_lowered(node) and any(_read_vector_counts(node)), "the pass ml_import must run first; it has not")
    return native.from_capsule(functools.partial(_build_capsule, node))


def _build_capsule(node: Node) -> object:
    from opweld_ml import _kernels  # noqa: PLC0415 (few models need it)

    with convert_to_model_error(node):
        counts, vectors = _read_vector_counts(node), read_array(node, "support_vectors")
        labels = read_class_labels(node) if node.op == CLASSIFIER else np.empty(0, np.int64)
        if len(counts) < 2 or min(counts) < 0 or len(labels) not in (0, len(counts)):
            raise ValueError(f"vectors_per_class must be {len(labels)} counts >= 0; got {counts}")
        if not len(vectors) or len(vectors) % sum(counts):
            raise ValueError(f"support_vectors has {len(vectors)} elements; expected {sum(counts)} equal rows")
        pair_count = len(counts) * (len(counts) - 1) // 2
        platt_count = pair_count if len(node.attrs.get("prob_a", ())) else 0
        gamma, coef0, degree = read_array(node, "kernel_params", count=3) if "kernel_params" in node.attrs else [0] * 3
        return _kernels.make_svm(
            KERNEL_TYPES.index(read_enum("kernel_type", node.attrs["kernel_type"], KERNEL_TYPES)),
            gamma,
            coef0,
            degree,
            vectors.reshape(sum(counts), -1),
            np.cumsum([0, *counts]),
            read_array(node, "coefficients", count=(len(counts) - 1) * sum(counts)),
            read_array(node, "rho", count=pair_count),
            read_array(node, "prob_a", count=platt_count),
            read_array(node, "prob_b", count=platt_count),
            labels,
            bool(node.attrs.get("one_class")),
        )


OPERATORS = [define_operator(name, _infer_outputs) for name in (CLASSIFIER, REGRESSOR)]
