"""Sum(f(Tree1(x)), g(Tree2(x)), ...)  ->  one TreeEnsembleRegressor, whose leaves hold the results of f, g, ...

An IsolationForest is converted to this form: each tree returns a leaf's id, from which a dozen element-wise nodes
compute a path length. The functions may differ only in the tables of their LabelEncoders.
"""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence

import numpy as np

from opweld import ELEMENTWISE, Array, Context, Decline, Node, Value, require
from opweld_ml.encoders import LABEL_ENCODER
from opweld_ml.ensembles import REGRESSOR

MAX_FUNCTION_NODES = 64
FUNCTION_OPS = frozenset([*ELEMENTWISE, LABEL_ENCODER, "Reshape"])
NODE_ATTRIBUTES = [f"nodes_{name}" for name in "nodeids featureids modes values truenodeids falsenodeids".split()]
MISSING = "nodes_missing_value_tracks_true"
TARGET_ATTRIBUTES = [f"target_{name}" for name in ("nodeids", "weights", "ids", "treeids")]
KNOWN_ATTRIBUTES = {*NODE_ATTRIBUTES, *TARGET_ATTRIBUTES, MISSING, "nodes_treeids", "nodes_hitrates"}
REQUIRED_SETTINGS = {"n_targets": 1, "post_transform": "NONE", "aggregate_function": "SUM"}


def _collect_function(result: Value) -> tuple[list[Node], list[Hashable]] | None:
    """The nodes from `result` back to the trees, and a key that is equal for functions of equal structure."""
    if result.producer is None:
        return None
    nodes, key = [result.producer], list[Hashable]()
    for node in nodes:
        key.append(node.op)
        if node.op == REGRESSOR:
            continue
        if node.op not in FUNCTION_OPS or len(nodes) > MAX_FUNCTION_NODES or node.output.shape != result.shape:
            return None
        key.append(tuple(node.attrs) if node.op == LABEL_ENCODER else tuple(node.attrs.items()))
        for value in node.operands:
            if producer := value.producer:
                if producer not in nodes:
                    nodes.append(producer)
                key.append(nodes.index(producer))
            elif value.constant is not None and (value.constant.size == 1 or node.op == "Reshape"):
                key.append((value.dtype, value.constant.tobytes()))
            else:
                return None
    return nodes, key


def _check_tree(tree: Node) -> None:
    """Declines unless the node is one tree whose result is the weight of its leaf."""
    attrs = tree.attrs
    settings = {name: attrs[name] for name in attrs.keys() - KNOWN_ATTRIBUTES}
    if settings != REQUIRED_SETTINGS or not all(name in attrs for name in (*NODE_ATTRIBUTES, *TARGET_ATTRIBUTES)):
        raise Decline(f"each tree must have list attributes and {REQUIRED_SETTINGS}; got {sorted(attrs)}")
    leaves = [
        index for index, mode in zip(attrs["nodes_nodeids"], attrs["nodes_modes"], strict=False) if mode == "LEAF"
    ]
    node_lists = [attrs[name] for name in (*NODE_ATTRIBUTES, "nodes_treeids", MISSING) if name in attrs]
    require(
        len({*map(len, node_lists)}) == 1
        and all(len(attrs[name]) == len(leaves) for name in TARGET_ATTRIBUTES)
        and len({*attrs.get("nodes_treeids", (0, 1)), *attrs["target_treeids"]}) == 1
        and not any(attrs["target_ids"])
        and sorted(leaves) == sorted(attrs["target_nodeids"]),
        "each TreeEnsembleRegressor must be 1 tree with 1 weight per leaf",
    )


def _encode_labels(encoder: Node, keys: Array) -> list[float]:
    attrs = encoder.attrs
    require("keys_int64s" in attrs and "values_floats" in attrs, "a LabelEncoder must map int64 keys to floats")
    require("default_tensor" not in attrs, "a LabelEncoder must have default_float; got default_tensor")
    if (ids := keys.tolist()) == attrs["keys_int64s"] and len(set(ids)) == len(ids):  # one key per leaf, in order
        return list(attrs["values_floats"])
    table = dict(zip(attrs["keys_int64s"][::-1], attrs["values_floats"][::-1], strict=True))
    return list(map(table.get, ids, itertools.repeat(attrs["default_float"])))


def _evaluate_leaves(context: Context, functions: Sequence[Sequence[Node]], trees: Sequence[Node]) -> Array:
    """The functions' results for all leaves. Each node of the shared structure is evaluated once, for all trees."""
    copies = {nodes[0]: nodes for nodes in zip(*functions, strict=True)}
    ends = list(itertools.accumulate(len(tree.attrs["target_weights"]) for tree in trees))
    results = {trees[0].output: np.fromiter(_join_attribute(trees, "target_weights"), np.float32)}

    def evaluate_value(value: Value) -> Array:
        if (node := value.producer) is None:
            return value.known_constant().reshape(())
        if value not in results:
            x = evaluate_value(node.input(0))
            require(x.ndim or node.op in ELEMENTWISE, f"{node.op} must depend on the tree; got a constant")
            if node.op == "Reshape":
                results[value] = x
            elif node.op == LABEL_ENCODER:
                parts = map(_encode_labels, copies[node], np.split(x, ends[:-1]), strict=True)
                results[value] = np.fromiter(itertools.chain.from_iterable(parts), np.float32)
            else:
                inputs = [operand and evaluate_value(operand) for operand in node.inputs]
                results[value] = context.evaluate(context.op.node(node.op, inputs, node.attrs))[0]
        return results[value]

    return evaluate_value(functions[0][0].output)


def _join_attribute(trees: Sequence[Node], name: str) -> list[object]:
    joined: list[object] = []
    for tree in trees:
        joined += tree.attrs.get(name) or [0] * len(tree.attrs["nodes_modes"])
    return joined


def _resolve_features(tree: Node) -> tuple[Value, Sequence[int]]:
    """The tree's input and feature ids, before any Gather of columns."""
    x, features = tree.input(0), tree.attrs["nodes_featureids"]
    gather = x.made_by("Gather")
    if gather and x.rank == gather.input(0).rank == 2 and gather.attrs["axis"] in (1, -1):
        columns = gather.input(1).ints
        if columns and min(*columns, *features) >= 0 and max(features) < len(columns):
            return gather.input(0), [columns[feature] for feature in features]
    return x, features


def _merge_trees(context: Context, node: Node) -> Value | None:
    if not (first := _collect_function(node.input(0))) or [item.op for item in first[0]].count(REGRESSOR) != 1:
        return None
    functions = []
    for value in node.operands:
        function = _collect_function(value)
        if not function or function[1] != first[1]:
            raise Decline(f"all operands must be the same function of one tree; got another for {value.name!r}")
        functions.append(function[0])
    tree_index = [item.op for item in first[0]].index(REGRESSOR)
    trees = [nodes[tree_index] for nodes in functions]
    for tree in trees:
        _check_tree(tree)
    inputs, features = zip(*map(_resolve_features, trees), strict=True)
    require(len(set(inputs)) == 1, f"the trees must share 1 input; got {len(set(inputs))}")
    require(node.output.dtype == "float32", f"the element type must be float32; got {node.output.dtype}")
    shapes = {value.shape for value in node.operands} | {tree.output.shape for tree in trees}
    require(len(shapes) == 1, f"the operands must have the shape of the trees' outputs; got {shapes}")
    weights = _evaluate_leaves(context, functions, trees)
    require(np.isfinite(weights).all(), "the leaves' results must be finite; got NaN or infinity")

    attrs: dict[str, object] = {name: _join_attribute(trees, name) for name in (*NODE_ATTRIBUTES, "target_nodeids")}
    attrs |= {"nodes_featureids": functools.reduce(operator.iconcat, features, []), "target_weights": weights.tolist()}
    attrs[MISSING] = _join_attribute(trees, MISSING) if any(MISSING in tree.attrs for tree in trees) else None
    for prefix in "nodes", "target":
        sizes = [len(tree.attrs[f"{prefix}_nodeids"]) for tree in trees]
        attrs[f"{prefix}_treeids"] = np.arange(len(trees)).repeat(sizes).tolist()
    # An ensemble adds its trees in an order of its own. Where that matters, each tree is a target, and the Sum stays.
    keeps_sum = context.is_rounding_sensitive(node.output)
    attrs["n_targets"] = len(trees) if keeps_sum else 1
    attrs["target_ids"] = attrs["target_treeids"] if keeps_sum else [0] * len(weights)
    op = context.op
    scores = op.node(REGRESSOR, inputs[:1], attrs).output
    if not keeps_sum:
        return scores
    return op.Sum(*op.node("Split", [scores], {"axis": 1, "num_outputs": len(trees)}, len(trees)).outputs)


def merge_leaf_functions(context: Context) -> None:
    nodes = context.graph.nodes()
    for node in nodes if any(node.op == REGRESSOR for node in nodes) else ():
        try:
            if node.op == "Sum" and len(node.inputs) > 1 and (result := _merge_trees(context, node)):
                context.replace(node, result)
        except Decline as decline:
            context.decline(node, str(decline))
