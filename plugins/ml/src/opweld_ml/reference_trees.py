"""Reference traversal of tree ensembles in NumPy. It is slow; faster kernels are verified against it."""

import graphlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from opweld import Array, Node
from opweld_ml.common import read_array, read_enum

COMPARISONS: dict[str, Callable[..., Any]] = {
    "BRANCH_LEQ": np.less_equal,
    "BRANCH_LT": np.less,
    "BRANCH_GTE": np.greater_equal,
    "BRANCH_GT": np.greater,
    "BRANCH_EQ": np.equal,
    "BRANCH_NEQ": np.not_equal,
}
MODES = (*COMPARISONS, "BRANCH_MEMBER")  # indexed by TreeEnsemble's enum values

NodeId = tuple[Any, int]  # (tree id, node id); in TreeEnsemble, ("node" or "leaf", index)


class Branch(NamedTuple):
    feature: int
    mode: str
    threshold: Any
    missing_is_true: bool
    children: tuple[NodeId, NodeId]

    def evaluate_condition(self, column: Array) -> Array:
        is_true: Array = COMPARISONS.get(self.mode, np.isin)(column, self.threshold)
        return is_true | np.isnan(column) if self.missing_is_true else is_true


class Trees(NamedTuple):
    roots: list[NodeId]
    branches: dict[NodeId, Branch]
    leaves: dict[NodeId, list[tuple[int, float]]]  # (target, weight) pairs

    def find_leaf_weights(self, x: Array) -> list[tuple[Array, int, float]]:
        """Returns (row indices, target, weight) for each weight of each leaf that rows of `x` reach."""
        leaf_weights, pending = [], [(root, np.arange(len(x))) for root in self.roots]
        while pending:
            name, rows = pending.pop()
            if (branch := self.branches.get(name)) is None:
                leaf_weights += [(rows, target, weight) for target, weight in self.leaves[name]]
            elif len(rows):
                is_true = branch.evaluate_condition(x[rows, branch.feature])
                pending += zip(branch.children, (rows[is_true], rows[~is_true]), strict=True)
        return leaf_weights


def read_trees(node: Node) -> Trees:
    trees = _read_tree_ensemble(node) if "tree_roots" in node.attrs else _read_legacy_ensemble(node)
    children = {name: branch.children for name, branch in trees.branches.items()}
    for role, names in ("root", trees.roots), ("child", [name for pair in children.values() for name in pair]):
        for kind, index in set(names) - trees.branches.keys() - trees.leaves.keys():
            if isinstance(kind, str):
                raise ValueError(f"{'root' if role == 'root' else kind} {index} is referenced but not defined")
            raise ValueError(f"tree {kind} has no node {index}, which is referenced as a child")
    try:
        graphlib.TopologicalSorter(children).prepare()
    except graphlib.CycleError as error:
        raise ValueError(f"the nodes must form trees; got the cycle {error.args[1]}") from None
    return trees


def _read_list(node: Node, name: str, count: int | None = None, dtype: Any = np.int64) -> list[Any]:
    return list(read_array(node, name, dtype, count).tolist())


def _read_branches(node: Node, modes: list[str], thresholds: list[Any], children: list[list[NodeId]]) -> list[Branch]:
    count, missing = len(modes), "nodes_missing_value_tracks_true"
    flags = _read_list(node, missing, count, bool) if len(node.attrs.get(missing, ())) else [False] * count
    columns = _read_list(node, "nodes_featureids", count), modes, thresholds, flags, zip(*children, strict=True)
    return [Branch(*row) for row in zip(*columns, strict=True)]


def _read_tree_ensemble(node: Node) -> Trees:
    mode_indices = _read_list(node, "nodes_modes")
    if unknown := set(mode_indices) - set(range(len(MODES))):
        raise ValueError(f"nodes_modes must be in [0, {len(MODES)}); got mode {min(unknown)}")
    modes, count = [MODES[index] for index in mode_indices], len(mode_indices)
    members = read_array(node, "membership_values", np.float64)
    sets = np.split(members, np.flatnonzero(np.isnan(members[:-1])) + 1)[::-1] if len(members) else []
    if len(sets) < (set_count := modes.count("BRANCH_MEMBER")):
        raise ValueError(f"membership_values has {len(sets)} sets; expected {set_count}, 1 per BRANCH_MEMBER node")
    splits = _read_list(node, "nodes_splits", count, np.float64)
    thresholds = [split if mode in COMPARISONS else sets.pop() for mode, split in zip(modes, splits, strict=True)]
    children = []
    for side in "true", "false":
        kinds = ["leaf" if is_leaf else "node" for is_leaf in _read_list(node, f"nodes_{side}leafs", count)]
        children.append(list(zip(kinds, _read_list(node, f"nodes_{side}nodeids", count), strict=True)))
    weights = _read_list(node, "leaf_weights", None, np.float64)
    leaf_weights = zip(_read_list(node, "leaf_targetids", len(weights)), weights, strict=True)
    return Trees(
        [("node", root) for root in _read_list(node, "tree_roots")],
        {("node", index): branch for index, branch in enumerate(_read_branches(node, modes, thresholds, children))},
        {("leaf", index): [entry] for index, entry in enumerate(leaf_weights)},
    )


def _read_legacy_ensemble(node: Node) -> Trees:
    modes = [read_enum("nodes_modes", mode, (*COMPARISONS, "LEAF")) for mode in node.attrs.get("nodes_modes", ())]
    tree_ids = _read_list(node, "nodes_treeids", len(modes))
    names, *children = (
        list(zip(tree_ids, _read_list(node, f"nodes_{kind}nodeids", len(modes)), strict=True))
        for kind in ("", "true", "false")
    )
    thresholds = _read_list(node, "nodes_values", len(modes), np.float64)
    nodes = dict(zip(names, _read_branches(node, modes, thresholds, children), strict=True))
    if len(nodes) < len(names):
        raise ValueError(f"nodes_nodeids must be unique in a tree; got {len(names) - len(nodes)} listed twice")
    branches = {name: branch for name, branch in nodes.items() if branch.mode != "LEAF"}
    prefix = "class" if node.op.endswith("Classifier") else "target"
    weights, leaf_weights = _read_list(node, f"{prefix}_weights", None, np.float64), defaultdict(list)
    columns = (_read_list(node, f"{prefix}_{kind}", len(weights)) for kind in ("treeids", "nodeids", "ids"))
    for tree, index, target, weight in zip(*columns, weights, strict=True):
        if (tree, index) not in nodes:
            raise ValueError(f"tree {tree} has no node {index}, which {prefix}_nodeids references")
        leaf_weights[tree, index].append((target, weight))
    child_ids = {child for branch in branches.values() for child in branch.children}
    roots = {name[0]: name for name in reversed(names) if name not in child_ids}
    return Trees(list(roots.values()), branches, {name: leaf_weights[name] for name in nodes.keys() - branches.keys()})
