"""Models with many nodes or large weights."""

import cProfile
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import oracle
import pytest
from small_models import build_model

import opweld
from opweld.ir import dims

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import load_shapes

pytestmark = pytest.mark.no_rerun


def count_calls(profile):
    """pstats would keep only one of the functions that share a name and a line, as generated methods do."""
    return sum(entry.callcount for entry in profile.getstats())


def count_load_calls(model):
    dims._derived_names.clear()  # a hit compares up to 64 symbols, so the count would depend on earlier loads
    with cProfile.Profile() as profile:
        opweld.InferenceSession(model)
    return count_calls(profile)


@pytest.mark.parametrize("shape_name", load_shapes.SHAPES)
def test_load_cost_is_linear_in_node_count(shape_name):
    opweld.InferenceSession(load_shapes.build_model(shape_name, 3))
    small, medium, large = (count_load_calls(load_shapes.build_model(shape_name, count)) for count in (18, 38, 58))
    assert large - medium < 1.2 * (medium - small)


@pytest.mark.parametrize("shape_name", load_shapes.SHAPES)
def test_wide_and_long_graphs_match_onnx_runtime(shape_name):
    model, rng = onnx.load_from_string(load_shapes.build_model(shape_name, 35)), np.random.default_rng(0)
    session, feeds = opweld.InferenceSession(model), {}
    for item in session.get_inputs():
        x = rng.standard_normal([size if isinstance(size, int) else 3 for size in item.shape], np.float32)
        feeds[item.name] = {
            "tensor(string)": np.where(x > 0, "v7", "").astype(object),
            "tensor(int64)": x.astype(int),
        }.get(item.type, x)
    for actual, expected in zip(session.run(None, feeds), oracle.run_onnxruntime(model, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max(), strict=True)


def test_replacing_one_input_does_not_rebuild_a_wide_node():
    x = opweld.Value("x")
    nodes = [opweld.Node("Neg", [x], {}) for _ in range(100)]
    wide = opweld.Node("Sum", [node.output for node in nodes] * 2, {})
    graph = opweld.Graph([x], [wide.output, *wide.inputs], [""] * 201)
    replacements = [opweld.Node("Abs", [x], {}).output for _ in nodes]
    with cProfile.Profile() as profile:
        for node, replacement in zip(nodes, replacements, strict=True):
            graph.replace({node.output: replacement})
    assert count_calls(profile) < 100 * len(nodes)
    assert list(wide.inputs) == graph.outputs[1:] == replacements * 2
    assert [value.output_count for value in replacements] == [2] * len(nodes)
    assert list(x.users) == [value.producer for value in replacements]


@pytest.mark.parametrize("disabled", [[], ["flatten_concats"]])
def test_load_memory_of_concat_chain_is_linear(disabled):
    model, options = load_shapes.build_model("concat_chain", 150), opweld.SessionOptions(disabled_passes=disabled)
    opweld.InferenceSession(load_shapes.build_model("concat_chain", 3), options)
    tracemalloc.start()
    try:
        opweld.InferenceSession(model, options)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 15 * 150 * 3 * 16 * 16 * 4  # all intermediate results are 75 times the output's size


def test_graph_depth_exceeds_recursion_limit():
    model = load_shapes.build_model("activations", 2500)
    (y,) = opweld.InferenceSession(model).run(None, {"v0": np.zeros((2, 8), np.float32)})
    assert y.shape == (2, 8)


@pytest.mark.large
def test_model_over_2_gb(tmp_path):
    rows, width = 600_000, 1024
    model = build_model(
        f"(int64[n] ids, float[{width},3] W) => (float[] y) {{ e = Gather(table, ids) y = MatMul(e, W) }}"
    )
    weights = onnx.numpy_helper.to_array(model.graph.initializer[0])
    tensor = model.graph.initializer.add(name="table", data_type=onnx.TensorProto.FLOAT, dims=[rows, width])
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="table")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    ids = np.array([0, 2**31 // (4 * width), rows - 1])
    table = np.memmap(tmp_path / "table", np.float32, "w+", shape=(rows, width))  # a sparse file
    table[ids] = np.random.default_rng(0).standard_normal((len(ids), width))
    table.flush()
    (y,) = opweld.InferenceSession(tmp_path / "model.onnx").run(None, {"ids": ids})
    np.testing.assert_allclose(y, table[ids] @ weights, atol=1e-3)
