"""Sums of functions of single trees, as an IsolationForest is converted, against ONNX Runtime."""

import numpy as np
import onnx.parser
import pytest
from oracle import run_onnxruntime

import opweld

pytestmark = pytest.mark.no_rerun

TREE_COUNT = 5


def format_tree(index, x, extra_attributes):
    """Trees differ in their depth, their ids, and in whether they track missing values."""
    rng, branch_count = np.random.default_rng(index), 2**index
    branches, leaves = range(branch_count), list(range(branch_count, 2 * branch_count + 1))
    zeros, node_count = [0] * len(leaves), 2 * branch_count + 1
    modes = ", ".join(['"BRANCH_LEQ"'] * branch_count + ['"LEAF"'] * len(leaves))
    missing = f"nodes_missing_value_tracks_true={[1] * node_count}," * (index % 2)
    return f"""leaf{index} = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_modes=[{modes}], {missing}
        nodes_treeids={[index % 2] * node_count}, nodes_nodeids={[*branches, *leaves]}, {extra_attributes}
        nodes_featureids={rng.integers(0, 3, branch_count).tolist() + zeros},
        nodes_values={rng.normal(size=node_count).round(2).tolist()},
        nodes_truenodeids={[2 * i + 1 for i in branches] + zeros},
        nodes_falsenodeids={[2 * i + 2 for i in branches] + zeros},
        target_treeids={[index % 2] * len(leaves)}, target_ids={zeros}, target_nodeids={leaves[::-1]},
        target_weights={[*map(float, leaves[::-1])]}>({x})
        id{index} = Cast<to=7>(leaf{index})
        size{index} = ai.onnx.ml.LabelEncoder<keys_int64s={leaves[1:]}, default_float=0.5,
            values_floats={rng.uniform(1, 9, branch_count).round(2).tolist()}>(id{index})"""


def build_forest(final_node="y = Neg(total)", gathers=False, extra_attributes="", last_op="Mul", floor="two"):
    nodes = []
    for i in range(TREE_COUNT):
        nodes.append(f"""columns{i} = Constant<value_ints=[{i}, 6, {5 - i}]>() x{i} = Gather<axis=1>(x, columns{i})
            {format_tree(i, f"x{i}" if gathers else "x", extra_attributes)} column{i} = Reshape(size{i}, shape)
            large{i} = Greater(column{i}, two) mask{i} = Cast<to=1>(large{i}) clipped{i} = Max({floor}, column{i})
            ratio{i} = Div(clipped{i}, leaf{i}) length{i} = {last_op if i == 3 else "Mul"}(ratio{i}, mask{i})""")
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20, "ai.onnx.ml": 3]>
        g (float[n,7] x, float[n,1] z) => (y) <float[1] two = {{2}}, int64[2] shape = {{-1, 1}}> {{
        {" ".join(nodes)} total = Sum({", ".join(f"length{i}" for i in range(TREE_COUNT))}) {final_node} }}""")


@pytest.mark.parametrize(
    ("settings", "ensemble_count", "tolerance"),
    [
        ({}, 1, 1e-6),
        ({"gathers": True}, 1, 1e-6),
        ({"final_node": "b = Less(total, two) y = Where(b, z, total)"}, 1, 0),
        ({"final_node": "y = Add(total, size2)"}, 2, 1e-6),
        ({"last_op": "Add"}, TREE_COUNT, 1e-6),
        ({"floor": "z"}, TREE_COUNT, 1e-6),
        ({"extra_attributes": "base_values=[1.0],"}, TREE_COUNT, 1e-6),
    ],
    ids=str,
)
def test_trees_are_merged(settings, ensemble_count, tolerance):
    model, rng = build_forest(**settings), np.random.default_rng(0)
    feeds = {"x": rng.standard_normal((200, 7), np.float32), "z": rng.standard_normal((200, 1), np.float32)}
    feeds["x"][rng.random((200, 7)) < 0.1] = np.nan
    session = opweld.InferenceSession(model.SerializeToString())
    assert sum("Tree" in step.op for step in session.explain().steps) == ensemble_count
    np.testing.assert_allclose(
        session.run(None, feeds)[0], run_onnxruntime(model, feeds)[0], rtol=tolerance, strict=True
    )
