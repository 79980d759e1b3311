"""Seeded ensembles against a row-by-row reference traversal, and against ONNX Runtime."""

import itertools
import operator
import os
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import opweld

pytestmark = pytest.mark.filterwarnings("ignore:.*would run in Python")

CONDITIONS = {
    "LEQ": operator.le, "LT": operator.lt, "GTE": operator.ge, "GT": operator.gt, "EQ": operator.eq, "NEQ": operator.ne,
    "MEMBER": lambda x, members: x in members,
}  # fmt: skip
COMPARISONS = list(CONDITIONS)[:6]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
AGGREGATES = {"AVERAGE": sum, "SUM": sum, "MIN": min, "MAX": max}
EDGE_VALUES = [0.0, -0.0, np.inf, -np.inf, np.nan, 1e-45, -1e-45, 3.4028234663852886e38, 0.1, 1.0, -1.0, 2.0, 1e-320]
FEATURE_COUNT = 5
# The kernel, and the reference kernel that runs without it.
ENGINES = {"trees": [], "ml": ["trees"]}


@dataclass(eq=False)
class Branch:
    feature: int
    mode: str
    threshold: object
    missing_is_true: bool
    if_true: object
    if_false: object


def make_random_tree(rng, leaves, values, modes, leaf):
    """A random tree. A leaf is a list of (target, weight)."""
    if leaves == 1:
        return leaf()
    mode, size, feature = str(rng.choice(modes)), rng.integers(1, leaves), int(rng.integers(FEATURE_COUNT))
    if_true, if_false = (make_random_tree(rng, count, values, modes, leaf) for count in (size, leaves - size))
    for _ in range(rng.integers(4) if mode == "EQ" else 0):  # a chain, as converters encode a set
        if_false = Branch(feature, mode, float(rng.choice(values)), rng.random() < 0.2, if_true, if_false)
    members = [value for value in rng.choice(values, rng.integers(1, 12)).tolist() if not np.isnan(value)] or [1.0]
    threshold = members if mode == "MEMBER" else float(rng.choice(values))
    return Branch(feature, mode, threshold, rng.random() < 0.4, if_true, if_false)


def find_leaf(node, row):
    while isinstance(node, Branch):
        x = row[node.feature]
        is_true = CONDITIONS[node.mode](x, node.threshold) or (node.missing_is_true and x != x)
        node = node.if_true if is_true else node.if_false
    return node


def compute_reference_scores(trees, x, targets, aggregate="SUM"):
    leaf_weights = [[[] for _ in range(targets)] for _ in x]
    for row, features in zip(leaf_weights, x.tolist(), strict=True):
        for target, weight in (entry for tree in trees for entry in find_leaf(tree, features)):
            row[target].append(weight)
    scores = [AGGREGATES[aggregate](weights or [0]) for row in leaf_weights for weights in row]
    return np.reshape(scores, (-1, targets)) / (len(trees) if aggregate == "AVERAGE" else 1)


def list_nodes(*roots):
    nodes, pending = {}, list(roots)
    for node in pending:
        if id(node) not in nodes:
            nodes[id(node)] = node
            pending += [node.if_true, node.if_false] if isinstance(node, Branch) else []
    return list(nodes.values())


def transpose_rows(rows, *names):
    return dict(zip(names, map(list, zip(*rows, strict=True)), strict=True))


def make_legacy_attrs(trees, prefix="target", dtype=np.float32):
    """The attributes of TreeEnsembleRegressor or TreeEnsembleClassifier."""
    rows, weights = [], []
    for tree, root in enumerate(trees):
        ids = {id(node): index for index, node in enumerate(list_nodes(root))}
        for index, node in enumerate(list_nodes(root)):
            if isinstance(node, Branch):
                test = node.feature, f"BRANCH_{node.mode}", node.threshold, int(node.missing_is_true)
                rows.append((tree, index, *test, ids[id(node.if_true)], ids[id(node.if_false)]))
            else:
                rows.append((tree, index, 0, "LEAF", 0.0, 0, 0, 0))
                weights += [(tree, index, *entry) for entry in node]
    names = "treeids nodeids featureids modes values missing_value_tracks_true truenodeids falsenodeids".split()
    attrs = transpose_rows(rows, *(f"nodes_{name}" for name in names))
    attrs |= transpose_rows(weights, *(f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")))
    if dtype == np.float64:
        attrs["nodes_values_as_tensor"] = np.array(attrs.pop("nodes_values"))
    return attrs


def make_ensemble_attrs(trees, dtype):
    """The attributes of TreeEnsemble."""
    internal, leaves = ([node for node in list_nodes(*trees) if isinstance(node, kind)] for kind in (Branch, list))
    ids = {id(node): index for part in (internal, leaves) for index, node in enumerate(part)}
    attrs = {"tree_roots": [ids[id(root)] for root in trees], "nodes_featureids": [node.feature for node in internal]}
    for side, children in (
        ("true", [node.if_true for node in internal]),
        ("false", [node.if_false for node in internal]),
    ):
        attrs[f"nodes_{side}nodeids"] = [ids[id(child)] for child in children]
        attrs[f"nodes_{side}leafs"] = [int(isinstance(child, list)) for child in children]
    members = [value for node in internal if node.mode == "MEMBER" for value in (*node.threshold, np.nan)]
    return attrs | {
        "nodes_modes": np.uint8([list(CONDITIONS).index(node.mode) for node in internal]),
        "nodes_splits": np.array([0 if node.mode == "MEMBER" else node.threshold for node in internal], dtype),
        "nodes_missing_value_tracks_true": [int(node.missing_is_true) for node in internal],
        "membership_values": np.array(members, dtype) if members else None,
        "leaf_targetids": [leaf[0][0] for leaf in leaves],
        "leaf_weights": np.array([leaf[0][1] for leaf in leaves], dtype),
    }


def make_model(kind, attrs, dtype=np.float32, shape=("rows", FEATURE_COUNT)):
    outputs = ["label", "scores"] if kind == "Classifier" else ["scores"]
    attrs = {k: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for k, v in attrs.items()}
    node = helper.make_node(f"TreeEnsemble{kind}", ["x"], outputs, domain="ai.onnx.ml", **attrs)
    x = helper.make_tensor_value_info("x", helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
    graph = helper.make_graph([node], "g", [x], [*map(helper.make_empty_tensor_value_info, outputs)])
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid("ai.onnx.ml", 3 if kind else 5)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def create_session(source, engine="trees"):
    session = opweld.InferenceSession(source, opweld.SessionOptions(disabled_passes=ENGINES[engine]))
    assert [step.plugin for step in session.explain().steps if "TreeEnsemble" in step.op] == [engine]
    return session


def make_leaf_factory(rng, targets, max_weights):
    """The leaves have integer weights, so that sums are exact and a wrong leaf is detected."""
    return lambda: [
        (int(target), float(rng.integers(-1000, 1000)))
        for target in rng.permutation(targets)[: rng.integers(1, max_weights + 1)]
    ]


def assert_scores(source, x, expected):
    """The row counts cover traversal, bottom-up evaluation and multithreading."""
    for engine in ENGINES:
        session = create_session(source, engine)
        for rows in (0, 1, 3, 70, len(x), 1100) if engine == "trees" else (0, len(x)):
            row_indices = np.arange(rows) % len(x)
            (scores,) = session.run(None, {"x": x[row_indices]})
            np.testing.assert_allclose(scores, expected[row_indices], rtol=2e-7, err_msg=f"{rows} rows on {engine}")


# trees, leaves in each, targets, max weights in a leaf, distinct thresholds
SHAPES = {
    "stumps": (60, 2, 1, 1, 30),
    "single leaves": (3, 1, 2, 1, 3),
    "small": (40, 13, 1, 1, 10),
    "30 leaves": (20, 30, 1, 1, 40),
    "60 leaves": (20, 60, 1, 1, 40),
    "256 leaves and many thresholds": (12, 256, 1, 1, 3000),
    "deep": (6, 300, 1, 1, 60),
    "deep with many weights": (4, 300, 3, 3, 20),
    "one weight": (30, 9, 7, 1, 20),
    "dense weights": (30, 9, 3, 3, 20),
    "wide weights": (30, 9, 6, 6, 20),
    "sparse weights": (30, 9, 90, 2, 20),
}


@pytest.mark.parametrize("modes", [COMPARISONS[:4], COMPARISONS], ids=["thresholds", "all modes"])
@pytest.mark.parametrize("shape", SHAPES)
def test_scores_match_reference_traversal(shape, modes):
    count, leaves, targets, max_weights, thresholds = SHAPES[shape]
    rng = np.random.default_rng([count, leaves, targets, len(modes)])
    values = np.float32([*EDGE_VALUES, *rng.normal(size=thresholds)])
    trees = [
        make_random_tree(rng, leaves, values, modes, make_leaf_factory(rng, targets, max_weights)) for _ in range(count)
    ]
    x = rng.choice([*values, *np.nextafter(values, np.float32(0)), *np.float32(EDGE_VALUES * 3)], (101, FEATURE_COUNT))
    assert_scores(
        make_model("Regressor", make_legacy_attrs(trees) | {"n_targets": targets}),
        x,
        compute_reference_scores(trees, x, targets),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int64])
def test_thresholds_in_float64(dtype):
    rng = np.random.default_rng(1)
    values = np.array([*EDGE_VALUES, *rng.normal(size=20) * 3, 2.0**40 + 1, -1e300, 1e300])
    trees = [make_random_tree(rng, 9, values, COMPARISONS, make_leaf_factory(rng, 1, 1)) for _ in range(50)]
    with np.errstate(all="ignore"):
        x = rng.choice([*values, *np.nextafter(values, 0), 2.0**40], (101, FEATURE_COUNT)).astype(dtype)
    source = make_model("Regressor", make_legacy_attrs(trees, dtype=np.float64) | {"n_targets": 1}, dtype)
    assert_scores(source, x, compute_reference_scores(trees, x, 1))


@pytest.mark.parametrize("aggregate", AGGREGATES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_sets_of_categories_and_aggregates(dtype, aggregate):
    rng = np.random.default_rng(2)
    values = np.array([*EDGE_VALUES, *range(-3, 200)], dtype)
    trees = [
        make_random_tree(rng, 7, values, ["MEMBER", "MEMBER", *CONDITIONS], make_leaf_factory(rng, 9, 1))
        for _ in range(25)
    ]
    x = rng.choice([*values, *values[:20], dtype(0.5)], (101, FEATURE_COUNT))
    attrs = make_ensemble_attrs(trees, dtype) | {
        "n_targets": 9,
        "aggregate_function": list(AGGREGATES).index(aggregate),
    }
    assert_scores(make_model("", attrs, dtype), x, compute_reference_scores(trees, x, 9, aggregate))


@pytest.mark.parametrize("targets", [1, 3])
def test_scores_are_bit_identical_across_batch_sizes(targets):
    rng = np.random.default_rng(4)
    values = np.float32(rng.normal(size=50))
    trees = [
        make_random_tree(rng, 8, values, ["LEQ"], lambda: list(enumerate(rng.normal(size=targets))))
        for _ in range(1100)
    ]
    session = create_session(make_model("Regressor", make_legacy_attrs(trees) | {"n_targets": targets}))
    x = np.float32(rng.normal(size=(300, FEATURE_COUNT)))
    (scores,) = session.run(None, {"x": x})
    for rows in 1, 2, 7, 17:
        np.testing.assert_array_equal(session.run(None, {"x": x[:rows]})[0], scores[:rows])


def test_unordered_nodes_with_sparse_ids():
    trees, x = make_small_forest(lambda rng: [(0, float(rng.integers(100)))])
    attrs = make_legacy_attrs(trees)
    order = np.random.default_rng(6).permutation(len(attrs["nodes_modes"]))
    attrs = {name: [items[i] for i in order] if name.startswith("nodes") else items for name, items in attrs.items()}
    attrs |= {name: [i * i + 3 for i in attrs[name]] for name in attrs if name.endswith(("nodeids", "treeids"))}
    assert_scores(make_model("Regressor", attrs | {"n_targets": 1}), x, compute_reference_scores(trees, x, 1))


def test_shared_subtrees():
    """Expanded, each tree would have 2^200 leaves. One row is enough work to partition the trees among threads."""
    tree = Branch(0, "LT", 0.0, False, [(0, 1.0)], [(1, 2.0)])
    for level in range(200):
        tree = Branch(
            level % FEATURE_COUNT, "LT", level / 100 - 1, False, tree, Branch(0, "GT", 1.0, True, [(1, 3.0)], tree)
        )
    x = np.float32(np.random.default_rng(5).normal(size=(70, FEATURE_COUNT)))
    session = create_session(make_model("", make_ensemble_attrs([tree] * 2000, np.float32) | {"n_targets": 2}))
    for part in x[:1], x:
        np.testing.assert_array_equal(
            session.run(None, {"x": part})[0], 2000 * compute_reference_scores([tree], part, 2)
        )


@pytest.mark.parametrize("isa", ["AVX2", "SSE41"])
@pytest.mark.no_rerun
def test_other_instruction_sets(isa):
    script = f"""import runpy; tests = runpy.run_path({__file__!r}); tests["ENGINES"].pop("ml")
check = tests["test_scores_match_reference_traversal"]
for shape in "small", "60 leaves", "wide weights": check(shape, tests["COMPARISONS"][:4 if "60" in shape else 6])"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"ONEDNN_MAX_CPU_ISA": isa}, check=True)


def assert_matches_onnxruntime(source, x, reference_source=None):
    expected = onnxruntime.InferenceSession(reference_source or source).run(None, {"x": x})
    for engine in ENGINES:
        for actual, reference in zip(create_session(source, engine).run(None, {"x": x}), expected, strict=True):
            if reference.dtype.kind == "f":
                np.testing.assert_allclose(actual, reference, rtol=1e-4, atol=1e-4, strict=True)
            else:
                np.testing.assert_array_equal(actual, reference, strict=True)


def make_small_forest(leaf, seed=3):
    rng = np.random.default_rng(seed)
    trees = [
        make_random_tree(rng, 6, np.float32([-1, 0, 0.5, 1, 2]), COMPARISONS[:4], lambda: leaf(rng)) for _ in range(4)
    ]
    return trees, rng.choice(np.float32([-2, -1, 0, 0.5, 1, 3, np.nan]), (23, FEATURE_COUNT))


@pytest.mark.parametrize(("transform", "targets"), sorted({*itertools.product(TRANSFORMS, [1, 3])} - {("LOGISTIC", 1)}))
def test_post_transforms_of_regressors(transform, targets):
    trees, x = make_small_forest(lambda rng: list(enumerate(rng.uniform(0.01, 0.1, targets))))
    attrs = {"n_targets": targets, "post_transform": transform, "base_values": [0.0, 0.1, 0.2][:targets]}
    assert_matches_onnxruntime(
        make_model("Regressor", make_legacy_attrs(trees) | attrs | {"aggregate_function": "AVERAGE"}), x
    )
    trees, x = make_small_forest(lambda rng: [(int(rng.integers(targets)), rng.uniform(0.01, 0.1))])
    # ONNX numbers SOFTMAX 1 and LOGISTIC 2. ONNX Runtime has them the other way round.
    number, attrs = TRANSFORMS.index(transform), make_ensemble_attrs(trees, np.float32) | {"n_targets": targets}
    source, reference_source = (
        make_model("", attrs | {"post_transform": n}) for n in (number, {1: 2, 2: 1}.get(number, number))
    )
    assert_matches_onnxruntime(source, x, reference_source)


@pytest.mark.parametrize("engine", ENGINES)
def test_logistic_applies_to_one_target(engine):
    trees, x = make_small_forest(lambda rng: [(0, rng.uniform(-1, 1))])
    source = make_model("Regressor", make_legacy_attrs(trees) | {"n_targets": 1, "post_transform": "LOGISTIC"})
    (scores,) = create_session(source, engine).run(None, {"x": x})
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-compute_reference_scores(trees, x, 1))), rtol=1e-5)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("class_id", [0, 1])
@pytest.mark.parametrize("base", [None, [-0.4], [0.1, 0.45]])
def test_the_label_is_the_class_with_the_highest_output(engine, transform, class_id, base):
    trees, x = make_small_forest(lambda rng: [(class_id, rng.uniform(0, 0.12 if base else 0.24))])
    base = [0.4] if base == [-0.4] and transform == "PROBIT" else base
    attrs = {"post_transform": transform, "base_values": base, "classlabels_int64s": [0, 1]}
    labels, scores = create_session(make_model("Classifier", make_legacy_attrs(trees, "class") | attrs), engine).run(
        None, {"x": x}
    )
    np.testing.assert_array_equal(labels, scores.argmax(1))


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("transform", "base"), [("LOGISTIC", 0.0), ("LOGISTIC", -0.4), ("SOFTMAX", -0.4), ("NONE", -0.4), ("NONE", 0.0)]
)
def test_boosted_trees_without_negative_leaves_sum_a_margin(engine, transform, base):
    trees, x = make_small_forest(lambda rng: [(0, rng.uniform(0, 0.2))])
    attrs = {"post_transform": transform, "base_values": [base], "classlabels_int64s": [7, 3]}
    labels, scores = create_session(make_model("Classifier", make_legacy_attrs(trees, "class") | attrs), engine).run(
        None, {"x": x}
    )
    margins = (compute_reference_scores(trees, x, 1) + base) * [-1, 1]
    exponent = -margins * (2 if transform == "SOFTMAX" else 1)
    np.testing.assert_allclose(scores, margins if transform == "NONE" else 1 / (1 + np.exp(exponent)), atol=1e-6)
    np.testing.assert_array_equal(labels, np.where(margins[:, 1] > 0, 3, 7))


@pytest.mark.parametrize("labels", [[7, 3], ["no", "yes"]])
@pytest.mark.parametrize(
    ("transform", "min_weight", "base"),
    [("NONE", 0, None), *itertools.product(["NONE", "LOGISTIC"], [-0.25], [None, [0.1]])],
)
def test_two_classes_with_one_score(transform, labels, min_weight, base):
    trees, x = make_small_forest(lambda rng: [(0, rng.uniform(min_weight, 0.25))])
    attrs = {"post_transform": transform, "base_values": base}
    attrs["classlabels_strings" if "no" in labels else "classlabels_int64s"] = labels
    assert_matches_onnxruntime(make_model("Classifier", make_legacy_attrs(trees, "class") | attrs), x)


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.int32])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_three_classes(transform, dtype):
    trees, x = make_small_forest(lambda rng: list(enumerate(rng.uniform(0, 0.2, 3))))
    attrs = {"post_transform": transform, "base_values": [0.1, 0.0, 0.05], "classlabels_strings": ["é", "b", "c"]}
    assert_matches_onnxruntime(
        make_model("Classifier", make_legacy_attrs(trees, "class") | attrs, dtype), np.nan_to_num(x).astype(dtype)
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_binary_label_is_argmax_and_ties_select_the_first_class(engine):
    def make_stump(low, high):
        return Branch(0, "LEQ", 0.0, False, low, high)

    x = np.float32([[-1] * FEATURE_COUNT, [1] * FEATURE_COUNT])
    labels = {"classlabels_int64s": [5, 7]}
    both = make_legacy_attrs([make_stump([(0, 0.8), (1, 0.2)], [(0, 0.3), (1, 0.7)])], "class") | labels
    assert create_session(make_model("Classifier", both), engine).run(None, {"x": x})[0].tolist() == [5, 7]
    tied = (
        make_legacy_attrs([make_stump([(0, 0.1 * (tree < 5))], [(0, 0.1 * (tree < 6))]) for tree in range(10)], "class")
        | labels
    )
    assert create_session(make_model("Classifier", tied), engine).run(None, {"x": x})[0].tolist() == [5, 7]


def test_float16_vector_input_with_optimized_file(tmp_path):
    trees, x = make_small_forest(lambda rng: [(0, float(rng.integers(100)))])
    source = make_model("", make_ensemble_attrs(trees, np.float16) | {"n_targets": 1}, np.float16, None)
    (tmp_path / "model.onnx").write_bytes(source)
    opweld.optimize(tmp_path / "model.onnx", tmp_path / "saved.onnx")
    for engine in ENGINES:
        (scores,) = create_session(tmp_path / "saved.onnx", engine).run(None, {"x": x[0].astype(np.float16)})
        np.testing.assert_array_equal(scores, compute_reference_scores(trees, x[:1], 1).astype(np.float16), strict=True)


TWO_LEVELS = [Branch(0, "LEQ", 0.0, False, Branch(1, "LT", 1.0, False, [(0, 1.0)], [(0, 2.0)]), [(0, 3.0)])]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("Regressor", {"nodes_truenodeids": [1, 0, 0, 0, 0]}, "cycle"),
        ("Regressor", {"nodes_truenodeids": [1, 1, 0, 0, 0]}, "cycle"),
        ("Regressor", {"nodes_falsenodeids": [2, 9, 0, 0, 0]}, "no node 9"),
        ("Regressor", {"nodes_falsenodeids": [2, -1, 0, 0, 0]}, "no node -1"),
        ("Regressor", {"nodes_nodeids": [0, 1, 2, 3, 3]}, "twice"),
        ("Regressor", {"nodes_featureids": [0, FEATURE_COUNT, 0, 0, 0]}, "feature 5"),
        ("Regressor", {"nodes_featureids": [-1, 0, 0, 0, 0]}, "feature -1"),
        ("Regressor", {"nodes_values": [0.0]}, "nodes_values"),
        ("Regressor", {"nodes_modes": ["BRANCH"] * 5}, "BRANCH"),
        ("Regressor", {"target_ids": [0, 1, 0]}, "target"),
        ("Regressor", {"target_nodeids": [2, 3, 8]}, "no node 8"),
        ("Regressor", {"base_values": [1.0, 2.0]}, "base_values"),
        ("Regressor", {"post_transform": "TANH"}, "TANH"),
        ("Regressor", {"n_targets": 0}, "targets"),
        ("Regressor", {"class_ids": [0]}, "unknown attribute 'class_ids'"),
        ("Regressor", {"nodes_values_as_tensor": np.zeros(5)}, "at most one of"),
        ("", {"base_values": [1.0]}, "unknown attribute 'base_values'"),
        ("", {"nodes_trueleafs": [0, 0], "nodes_truenodeids": [1, 0]}, "cycle"),
        ("", {"nodes_truenodeids": [2, 1]}, "node 2"),
        ("", {"nodes_falsenodeids": [0, 3]}, "leaf 3"),
        ("", {"tree_roots": [2]}, "root 2"),
        ("", {"nodes_modes": np.uint8([6, 0])}, "membership_values"),
        ("", {"nodes_modes": np.uint8([7, 0])}, "mode 7"),
    ],
)
def test_malformed_ensemble_raises_model_error(engine, kind, change, message):
    attrs = make_legacy_attrs(TWO_LEVELS) if kind else make_ensemble_attrs(TWO_LEVELS, np.float32)
    with pytest.raises(opweld.ModelError, match=message):
        create_session(make_model(kind, attrs | {"n_targets": 1} | change), engine)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("shape", "message"), [((3, 1), "2 features"), ((2, 3, 4), "matrix")])
def test_wrong_input_shape_raises_run_error(engine, shape, message):
    session = create_session(
        make_model("Regressor", make_legacy_attrs(TWO_LEVELS) | {"n_targets": 1}, shape=None), engine
    )
    with pytest.raises(opweld.RunError, match=message):
        session.run(None, {"x": np.zeros(shape, np.float32)})
