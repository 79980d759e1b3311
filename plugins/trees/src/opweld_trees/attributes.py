"""Reads the attributes of ONNX's three tree operators into a canonical form. Malformed attributes raise ValueError."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opweld import Array

Attributes = Mapping[str, Any]

# Indexed by TreeEnsemble's enum values.
MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
MEMBER, LEAF = MODES.index("BRANCH_MEMBER"), MODES.index("LEAF")
MAX_COLUMNS = 1 << 24


class Nodes(NamedTuple):
    """The internal nodes. A child or a root is an internal node's index, or the complement of a leaf's index."""

    roots: Array
    if_true: Array
    if_false: Array
    features: Array
    modes: Array
    missing_is_true: Array
    thresholds: Array
    members: Array


class Weights(NamedTuple):
    leaves: Array
    targets: Array
    values: Array
    leaf_count: int
    target_count: int
    aggregate: int


def read_tree_ensemble(attrs: Attributes) -> tuple[Nodes, Weights]:
    """Reads TreeEnsemble, which lists internal nodes and leaves separately."""
    modes, values = read_array(attrs, "nodes_modes", np.int64), read_array(attrs, "leaf_weights", np.float64)
    check_range(modes, LEAF, "branch mode")

    def read_children(side: str) -> Array:
        ids = read_array(attrs, f"nodes_{side}nodeids", np.int64, len(modes))
        is_leaf = read_array(attrs, f"nodes_{side}leafs", bool, len(modes))
        check_range(ids[is_leaf], len(values), "leaf")
        check_range(ids[~is_leaf], len(modes), "child node")
        return np.where(is_leaf, ~ids, ids)

    roots, members = read_array(attrs, "tree_roots", np.int64), read_array(attrs, "membership_values", np.float64)
    check_range(roots, len(modes), "root")
    members = np.append(members, np.nan) if members.size and not np.isnan(members[-1]) else members
    if (set_count := np.isnan(members).sum()) < (expected := (modes == MEMBER).sum()):
        raise ValueError(f"membership_values has {set_count} sets; expected {expected}, 1 per BRANCH_MEMBER node")
    features, missing, thresholds = _read_conditions(attrs, "nodes_splits", len(modes))
    nodes = Nodes(roots, read_children("true"), read_children("false"), features, modes, missing, thresholds, members)
    targets = read_array(attrs, "leaf_targetids", np.int64, len(values))
    aggregate = read_enum("aggregate_function", attrs["aggregate_function"], AGGREGATES)
    return nodes, Weights(np.arange(len(values)), targets, values, len(values), attrs.get("n_targets", 0), aggregate)


def read_legacy_ensemble(attrs: Attributes, prefix: str, target_count: int) -> tuple[Nodes, Weights]:
    """Reads TreeEnsembleRegressor or TreeEnsembleClassifier, which identify a node by (tree id, node id)."""
    from opweld_trees._kernel import find_node_indices  # noqa: PLC0415 (few models need it)

    names = attrs.get("nodes_modes", ())
    codes = {name: read_enum("nodes_modes", name, MODES) for name in set(names)}
    modes = np.fromiter(map(codes.__getitem__, names), np.uint8, len(names))
    if MEMBER in codes.values():
        raise ValueError("nodes_modes must be comparisons or LEAF; got BRANCH_MEMBER, which requires TreeEnsemble")
    trees, ids = (read_array(attrs, f"nodes_{name}", np.int64, len(modes)) for name in ("treeids", "nodeids"))
    is_internal = modes != LEAF
    true_indices, false_indices = (
        find_node_indices(
            trees, ids, trees[is_internal], read_array(attrs, f"nodes_{side}nodeids", np.int64, len(modes))[is_internal]
        )
        for side in ("true", "false")
    )
    is_parentless = np.ones(len(modes), bool)
    is_parentless[true_indices] = is_parentless[false_indices] = False
    roots = np.flatnonzero(is_parentless)[np.unique(trees[is_parentless], return_index=True)[1]]
    child_codes = np.where(
        is_internal, np.cumsum(is_internal, dtype=np.int32) - 1, -np.cumsum(~is_internal, dtype=np.int32)
    )
    features, missing, thresholds = _read_conditions(attrs, "nodes_values", len(modes), is_internal)
    nodes = Nodes(
        child_codes[roots],
        child_codes[true_indices],
        child_codes[false_indices],
        features,
        modes[is_internal],
        missing,
        thresholds,
        np.empty(0),
    )

    values = read_array(attrs, f"{prefix}_weights", np.float64)
    targets, *node_ids = (
        read_array(attrs, f"{prefix}_{k}", np.int64, len(values)) for k in ("ids", "treeids", "nodeids")
    )
    leaves = ~child_codes[find_node_indices(trees, ids, *node_ids)]
    if not (is_leaf_weight := leaves >= 0).all():  # old converters also weighted internal nodes
        leaves, targets, values = leaves[is_leaf_weight], targets[is_leaf_weight], values[is_leaf_weight]
    aggregate = read_enum("aggregate_function", attrs.get("aggregate_function", "SUM"), AGGREGATES)
    return nodes, Weights(leaves, targets, values, len(modes) - len(true_indices), target_count, aggregate)


def read_array(attrs: Attributes, name: str, dtype: Any, count: int | None = None) -> Array:
    """Reads the list attribute `name`, or its `_as_tensor` variant."""
    items = attrs.get(f"{name}_as_tensor", attrs.get(name, ()))
    # On a list, asarray is slower, since it first infers the shape.
    array = np.fromiter(items, dtype, len(items)) if isinstance(items, list) else np.asarray(items, dtype).ravel()
    if count is not None and len(array) != count:
        raise ValueError(f"{name} has {len(array)} elements; expected {count}")
    return array


def read_enum(attribute: str, value: str | int, names: tuple[str, ...]) -> int:
    if value not in (*names, *range(len(names))):
        raise ValueError(f"{attribute} must be one of {', '.join(names)}; got {value!r}")
    return names.index(value) if isinstance(value, str) else value


def check_range(indices: Array, count: int, kind: str) -> None:
    for index in (indices.min(), indices.max()) if indices.size else ():
        if not 0 <= index < count:
            raise ValueError(f"{kind} {index} is out of range; expected an index in [0, {count})")


def _read_conditions(
    attrs: Attributes, thresholds: str, count: int, selection: Array | slice = slice(None)
) -> list[Array]:
    missing = "nodes_missing_value_tracks_true"
    return [
        read_array(attrs, "nodes_featureids", np.int64, count)[selection],
        (read_array(attrs, missing, bool, count) if len(attrs.get(missing, ())) else np.zeros(count, bool))[selection],
        read_array(attrs, thresholds, np.float64, count)[selection],
    ]
