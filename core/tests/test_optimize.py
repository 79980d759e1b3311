"""Optimized files: see docs/optimized-files.md."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import opweld
from opweld.formats.saved import attributes

ENCODER = """
<ir_version: 10, opset_import: ["": 17], producer_name: "exporter", metadata_props: ["labels": "a,b"]>
encoder (int64[batch, length] ids, float[batch, length] mask) => (float[batch, length, 24] y)
<int64[4] heads = {0, 0, 3, 8}, int64[3] merged = {0, 0, 24}, int64[2] axes = {1, 2}, float root = {2.8284}> {
    embedded = Gather(table, ids)
    x = LayerNormalization(embedded, gain, bias)
    q0 = MatMul(x, wq)  q1 = Add(q0, bias)  q2 = Reshape(q1, heads)  q = Transpose<perm = [0, 2, 1, 3]>(q2)
    k0 = MatMul(x, wk)  k1 = Reshape(k0, heads)  k = Transpose<perm = [0, 2, 3, 1]>(k1)
    v0 = MatMul(x, wv)  v1 = Reshape(v0, heads)  v = Transpose<perm = [0, 2, 1, 3]>(v1)
    s0 = MatMul(q, k)  s1 = Div(s0, root)  m = Unsqueeze(mask, axes)  s2 = Add(s1, m)  p = Softmax(s2)
    c0 = MatMul(p, v)  c1 = Transpose<perm = [0, 2, 1, 3]>(c0)  c = Reshape(c1, merged)
    o0 = MatMul(c, wq)  o1 = LeakyRelu<alpha = 0.1>(o0)  o = Add(o1, x)
    y = LayerNormalization(o, gain, bias)
}"""
IMAGES = """
<ir_version: 7, opset_import: ["": 11]>
images (float[batch, 5, size, size] x) => (float[batch, 24] y) <float zero = {0}, float six = {6}> {
    a = Conv<pads = [1, 1, 1, 1]>(x, filters)  b = BatchNormalization(a, gain, bias, bias, variance)
    c = Clip(b, zero, six)  s = Sigmoid(c)  t = Mul(c, s)  d = GlobalAveragePool(t)
    e = Flatten(d)  f = Gemm(e, wq, bias)  y = Softmax(f)
}"""
BRANCHES = """
<ir_version: 10, opset_import: ["": 18]>
branches (float[rows, 24] x, bool condition) => (float[rows, 24] y) <int64 count = {3}> {
    y = If(condition) <
        then_branch = single () => (float[rows, 24] r) { p = MatMul(x, wq)  r = Relu(p) },
        else_branch = looped () => (float[rows, 24] last) {
            last = Loop(count, "", x) <body = step (int64 i, bool cond_in, float[rows, 24] h)
                                             => (bool cond_out, float[rows, 24] t) {
                cond_out = Identity(cond_in)  p = MatMul(h, wq)  t = Tanh(p)
            }>
        }>
}"""
SHAPES = {"table": (11, 24), "filters": (24, 5, 3, 3), "gain": (24,), "bias": (24,), "variance": (24,)}
SHAPES |= dict.fromkeys(["wq", "wk", "wv"], (24, 24))
FORMAT_1 = Path(__file__).with_name("format_1.onnxtxt")


def generate_floats(*shape):
    return np.random.default_rng(shape).normal(0, 0.3, shape).astype(np.float32)


TOKENS = {"ids": np.arange(10).reshape(2, 5), "mask": generate_floats(2, 5)}
CASES = {
    "encoder": (ENCODER, TOKENS),
    "images": (IMAGES, {"x": generate_floats(2, 5, 7, 9)}),  # the two dimensions named `size` differ
    "then": (BRANCHES, {"x": generate_floats(3, 24), "condition": np.array(True)}),
    "else": (BRANCHES, {"x": generate_floats(3, 24), "condition": np.array(False)}),
}


def parse_model(text):
    model, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name, shape in SHAPES.items():
        weights = rng.uniform(0.1 if name == "variance" else -0.4, 0.4, shape).astype(np.float32)
        if f" {name}" in text or f"({name}" in text:
            model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    return model


def list_steps(session):
    return sorted((step.label, step.kernel) for step in session.explain().steps)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.onnx"


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_file_is_valid_and_runs_in_onnxruntime_and_opweld(case, external_data, output_path):
    model, feeds = parse_model(CASES[case][0]), CASES[case][1]
    opweld.optimize(model, output_path, external_data=external_data)
    onnx.checker.check_model(output_path, full_check=True)
    assert "FC" in {function.name for function in onnx.load(output_path).functions}
    assert onnx.load(output_path).opset_import[0].version <= 23
    expected = oracle.run_onnxruntime(model, feeds)
    assert_close(onnxruntime.InferenceSession(output_path).run(None, feeds), expected)
    for pass_set in ("default", "none"):
        assert_close(
            opweld.InferenceSession(output_path, opweld.SessionOptions(1, pass_set)).run(None, feeds), expected
        )
    assert list_steps(opweld.InferenceSession(output_path)) == list_steps(opweld.InferenceSession(model))


@pytest.mark.parametrize(
    "option_values", [{"skip_padding": True}, {"precision": "bf16"}, {"precision": "int8"}], ids=str
)
def test_lossy_options_apply_only_at_load(option_values, output_path, tmp_path):
    model, options = parse_model(ENCODER), opweld.SessionOptions(**option_values)
    opweld.optimize(model, output_path, options)
    opweld.optimize(model, tmp_path / "default.onnx")
    assert output_path.read_bytes() == (tmp_path / "default.onnx").read_bytes()
    assert_close(*(opweld.InferenceSession(item, options).run(None, TOKENS) for item in (output_path, model)))


def test_fused_nodes_survive_reload_and_reoptimization(output_path, tmp_path):
    opweld.optimize(parse_model(ENCODER), output_path)
    assert opweld.InferenceSession(output_path).explain().nodes_before == len(onnx.load(output_path).graph.node)
    opweld.optimize(output_path, tmp_path / "again.onnx")
    first, second = (onnx.load(path) for path in (output_path, tmp_path / "again.onnx"))
    assert [node.op_type for node in first.graph.node] == [node.op_type for node in second.graph.node]
    assert first.metadata_props == second.metadata_props


def test_metadata_is_preserved_and_lists_plugins(output_path):
    model = parse_model(ENCODER)
    before = opweld.InferenceSession(model, opweld.SessionOptions(optimized_model_filepath=output_path))
    after = opweld.InferenceSession(output_path)
    assert (after.get_inputs(), after.get_outputs()) == (before.get_inputs(), before.get_outputs())
    metadata = after.get_modelmeta().custom_metadata_map
    assert (after.get_modelmeta().producer_name, metadata["labels"], metadata["opweld.format"]) == (
        "exporter",
        "a,b",
        "1",
    )
    assert f"opweld-fc-enable=={opweld.__version__}" in metadata["opweld.plugins"].split()


def test_branches_share_one_copy_of_a_weight(output_path):
    opweld.optimize(parse_model(BRANCHES), output_path)
    assert output_path.read_bytes().count(parse_model(BRANCHES).graph.initializer[-1].raw_data) == 1


def test_tied_weights_are_stored_once(output_path):
    model = parse_model("""<ir_version: 10, opset_import: ["": 18]> g (int64[b, n] ids) => (float[b, n, 11] y) {
        x = Gather(table, ids)  head = Transpose(table)  y = MatMul(x, head) }""")
    opweld.optimize(model, output_path)
    assert [item.name for item in onnx.load(output_path).graph.initializer] == ["table"]
    assert_close(
        oracle.run_onnxruntime(output_path, {"ids": TOKENS["ids"]}),
        oracle.run_onnxruntime(model, {"ids": TOKENS["ids"]}),
    )


EXPAND = """<ir_version: 10, opset_import: ["": 18]>
    g (float[n] a, float[n] b) => (float[m] y) { size = Shape(b)  y = Expand(a, size) }"""
SCALED = """<ir_version: 10, opset_import: ["": 18]>
    g (float[n, 24] x, float scale, float[24] bias) => (y) {
        p = MatMul(x, wq)  q = Add(p, bias)  y = Mul(q, scale) }"""


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (EXPAND, {"a": generate_floats(1), "b": generate_floats(3)}),
        (ENCODER, TOKENS | {"mask": generate_floats(1, 5)}),
        (SCALED, {"x": generate_floats(3, 24), "scale": generate_floats()}),
        (SCALED, {"x": generate_floats(3, 24), "scale": generate_floats(), "bias": generate_floats(24)}),
        (SCALED, {"x": generate_floats(3, 24), "scale": generate_floats(3, 1)}),
    ],
    ids=["names", "broadcast mask", "default", "overridden initializer", "matrix for a scalar"],
)
def test_the_file_accepts_every_request_that_its_source_accepts(text, feeds, output_path):
    model, feeds = parse_model(text), {name: np.asarray(value) for name, value in feeds.items()}
    opweld.optimize(model, output_path)
    onnx.checker.check_model(output_path, full_check=True)
    expected = oracle.run_onnxruntime(model, feeds)
    assert_close(opweld.InferenceSession(output_path).run(None, feeds), expected)
    assert_close(oracle.run_onnxruntime(output_path, feeds), expected)


@pytest.mark.parametrize(
    ("key", "value", "feeds", "message"),
    [
        ("opweld.equal_dimensions", "n", {"a": generate_floats(1), "b": generate_floats(3)}, r"one name \(n\)"),
        ("opweld.not_empty", '[["a", 0]]', {"a": generate_floats(0), "b": generate_floats(0)}, "an input is empty"),
    ],
)
def test_assumptions_stored_by_an_earlier_release_are_enforced(key, value, feeds, message, output_path):
    model = parse_model(EXPAND)
    onnx.helper.set_model_props(model, {"opweld.format": "1", key: value})
    opweld.optimize(model, output_path)
    for item in model, output_path:
        with pytest.raises(opweld.InputError, match=message):
            opweld.InferenceSession(item).run(None, feeds)


def test_source_and_weights_are_never_overwritten(tmp_path):
    source = tmp_path / "model.onnx"
    onnx.save(parse_model(ENCODER), source, save_as_external_data=True, location="weights")
    (tmp_path / "link").symlink_to("weights")
    os.link(source, tmp_path / "hard_link")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for target in before:
        with pytest.raises(opweld.OptionError, match="holds the model or its weights"):
            opweld.optimize(source, target)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("successful_write_count", [0, 1])
def test_interrupted_write_preserves_existing_model(successful_write_count, output_path, monkeypatch):
    opweld.optimize(parse_model(ENCODER), output_path, external_data=True)
    expected = opweld.InferenceSession(output_path).run(None, TOKENS)
    outcomes = [KeyboardInterrupt(), *[None] * successful_write_count]

    def fail_fsync(_descriptor):
        if error := outcomes.pop():
            raise error

    monkeypatch.setattr(os, "fsync", fail_fsync)
    with pytest.raises(KeyboardInterrupt):
        opweld.optimize(parse_model(IMAGES), output_path, external_data=True)
    np.testing.assert_array_equal(opweld.InferenceSession(output_path).run(None, TOKENS), expected)
    assert not list(output_path.parent.glob("*.tmp"))


def read_stored_sample(old="", new=""):
    """Do not regenerate the file: it tests backward compatibility with format 1."""
    assert old in FORMAT_1.read_text()
    return onnx.parser.parse_model(FORMAT_1.read_text().replace(old, new))


@pytest.mark.parametrize("pass_set", ["default", "onednn", "none"])
def test_format_1_still_opens(pass_set):
    session = opweld.InferenceSession(read_stored_sample(), opweld.SessionOptions(1, pass_set))
    assert_close(session.run(None, {"x": [[1, 2, 3], [-1, 0, 1]]})[0], [[-3.25, 23.5], [-2.25, 7.5]])


@pytest.mark.parametrize(
    ("old", "new"),
    [("= LeakyRelu", "= Elu"), ("FC", "Unknown"), ("in_num_col_dims", "renamed"), ('"leaky_relu', '"unknown')],
)
def test_stored_function_defines_node_semantics(old, new):
    model, feeds = read_stored_sample(old, new), {"x": generate_floats(4, 3)}
    assert_close(opweld.InferenceSession(model).run(None, feeds), oracle.run_onnxruntime(model, feeds))


def test_newer_format_version_is_rejected():
    with pytest.raises(opweld.UnsupportedError, match=r"format '2'.*upgrade"):
        opweld.InferenceSession(read_stored_sample('"opweld.format": "1"', '"opweld.format": "2"'))


NUMBERS = st.floats(allow_nan=False).map(lambda number: number + 0.0)
POST_OPS = st.builds(opweld.PostOp, st.just("clip"), NUMBERS, st.just(math.inf) | NUMBERS)
LEAVES = st.booleans() | st.integers(-(2**63), 2**63 - 1) | NUMBERS | st.text() | POST_OPS


@settings(derandomize=True, database=None, deadline=None, max_examples=50)
@given(
    st.sampled_from(["size", "post_ops", "size_json"]),
    st.recursive(LEAVES, lambda inner: st.lists(inner) | st.lists(inner).map(tuple), max_leaves=6),
)
def test_attributes_round_trip(name, value):
    assert repr(attributes.decode_attributes([attributes.encode_attribute(name, value)])) == repr({name: value})
