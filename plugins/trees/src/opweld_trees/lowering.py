"""The kernel for tree ensembles, and the rules that prepare nodes for it.

The kernel takes float features and outputs integer labels. The pass lowers other ensembles to that form:

    TreeEnsemble(x: int64 or float16)         ->  TreeEnsemble(Cast(x))
    TreeEnsembleClassifier<string labels>(x)  ->  Gather(labels, TreeEnsembleClassifier<0, 1, ...>(x))
"""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto

import opweld
import opweld_native as native
from opweld_trees import attributes
from opweld_trees.capsule import build_capsule
from opweld_trees.scoring import read_scoring

ENSEMBLE, REGRESSOR, CLASSIFIER = (f"ai.onnx.ml.TreeEnsemble{kind}" for kind in ("", "Regressor", "Classifier"))
OPERATORS = (ENSEMBLE, REGRESSOR, CLASSIFIER)


@opweld.kernel(*OPERATORS, dtypes=["float32", "float64"])
def tree_ensemble(node: opweld.Node) -> opweld.Implementation:
    opweld.require(
        not node.attrs.get("classlabels_strings"), "the labels must be classlabels_int64s; got classlabels_strings"
    )
    schema = opweld.schema_of(node.op)
    unknown = sorted(node.attrs.keys() - (schema.attributes if schema else ()))
    opweld.require(not unknown, f"the attributes must be those of ONNX's schema; got {unknown}")
    is_f64 = node.input(0).dtype == "float64"
    precision = {"has_f64_input": is_f64, "has_f64_scores": is_f64 and node.op == ENSEMBLE}
    return native.from_capsule(functools.partial(build_capsule, str(node), _read_records(node), **precision))


def _read_records(node: opweld.Node) -> tuple[Any, ...]:
    x = node.input(0)
    columns = x.shape[-1] if x.shape and isinstance(x.shape[-1], int) else attributes.MAX_COLUMNS
    try:
        nodes, weights = _read_ensemble(node.op, node.attrs)
        if not 0 < weights.target_count <= attributes.MAX_COLUMNS:
            raise ValueError(f"expected 1 to {attributes.MAX_COLUMNS} targets or classes; got {weights.target_count}")
        attributes.check_range(nodes.features, min(columns, attributes.MAX_COLUMNS), "feature")
        attributes.check_range(weights.targets, weights.target_count, "target or class")
        return nodes, weights, read_scoring(node.attrs, weights, len(nodes.roots))
    except (ValueError, TypeError) as error:
        raise opweld.ModelError(f"{node} is malformed: {error}") from None


def _read_ensemble(op: str, attrs: Mapping[str, Any]) -> tuple[attributes.Nodes, attributes.Weights]:
    if op == ENSEMBLE:
        return attributes.read_tree_ensemble(attrs)
    if op == REGRESSOR:
        return attributes.read_legacy_ensemble(attrs, "target", attrs.get("n_targets", 0))
    return attributes.read_legacy_ensemble(attrs, "class", len(attrs.get("classlabels_int64s", ())))


@opweld.rule(lambda op, x: op(OPERATORS, x))
def float_features(op: opweld.Builder, node: opweld.Node, x: opweld.Value) -> list[opweld.Value] | None:
    if x.dtype not in ("int32", "int64", "float16"):
        return None
    # An integer is compared in the thresholds' type.
    is_f64 = np.asarray(node.attrs.get("nodes_values_as_tensor", 0)).dtype == np.float64
    outputs = list(op.like(node, [op.Cast(x, to=TensorProto.DOUBLE if is_f64 else TensorProto.FLOAT)]).outputs)
    return [op.CastLike(outputs[0], x)] if node.op == ENSEMBLE else outputs


@opweld.rule(lambda op, x: op([CLASSIFIER], x))
def numbered_classes(op: opweld.Builder, node: opweld.Node) -> list[opweld.Value] | None:
    if not (names := node.attrs.get("classlabels_strings")):
        return None
    class_indices, scores = op.like(node, classlabels_strings=None, classlabels_int64s=list(range(len(names)))).outputs
    return [op.Gather(np.array(names, object), class_indices), scores]
