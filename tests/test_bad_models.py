"""A bad model gives an error that names the cause, within a cap on memory and time."""

import os

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from resource_limits import limit_resources
from small_models import build_model

import opweld
from opweld.formats.reader import MAX_NESTING

WEIGHTS = np.arange(600, dtype=np.float32)


@pytest.fixture(autouse=True)
def _apply_resource_limits():
    with limit_resources():
        yield


def assert_rejected(model, cause):
    with pytest.raises(opweld.ModelError, match=cause):
        opweld.InferenceSession(model)


def make_add_model(tensor):
    model = build_model("(float[n] x) => (float[] y) { y = Add(x, w) }")
    model.graph.initializer.append(tensor)
    return model


def save_external_model(directory, location, **entries):
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=WEIGHTS.shape, data_location=TensorProto.EXTERNAL)
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "model.onnx").write_bytes(make_add_model(tensor).SerializeToString())
    return directory / "model.onnx"


def assert_adds_the_weights(model):
    np.testing.assert_array_equal(opweld.InferenceSession(model).run(None, {"x": WEIGHTS})[0], 2 * WEIGHTS)


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><title>404</title>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (bytes(1000), "not an ONNX model"),
        (b"\x08\x09", "holds no graph"),
        (b"\x3a" + b"\xff" * 9 + b"\x01", "truncated"),
    ],
)
def test_invalid_model_file(tmp_path, contents, cause):
    (tmp_path / "wrong.onnx").write_bytes(contents)
    assert_rejected(tmp_path / "wrong.onnx", rf"wrong\.onnx.*{cause}")
    assert_rejected(contents, cause)


def test_path_is_not_a_regular_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert_rejected(tmp_path / "absent.onnx", r"absent\.onnx.*No such file")
    assert_rejected(tmp_path, "not a regular file")
    assert_rejected(tmp_path / "pipe", "not a regular file")
    assert_rejected("nul\0.onnx", "null")
    assert_rejected("hf://owner", "OWNER/REPO/FILE")
    assert_rejected(7, "type int")


def test_a_truncated_file():
    data = make_add_model(onnx.numpy_helper.from_array(WEIGHTS, "w")).SerializeToString()
    assert_adds_the_weights(data)
    for length in [*range(1, 100), *range(100, len(data), 97), *range(-60, 0)]:
        assert_rejected(data[:length], "truncated|holds no graph")


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("a = Add(x, b) b = Relu(a) y = Neg(b)", "node '[aby]' reads '[ab]', which depends on a cycle"),
        ("y = Add(x, y)", "Add node 'y' .*cycle"),
        ("y = Add(x, ghost)", "Add node 'y' reads 'ghost', which has no producer"),
        ("z = Relu(x)", "graph output 'y' has no producer"),
        ("y = Relu(x) y = Neg(x)", "'y' more than once"),
        ("y = Frobnicate(x)", "Frobnicate node 'y': ONNX has no such operator"),
        ("y = acme.Frobnicate(x)", "acme.Frobnicate node 'y'"),
        ("y = Add(x)", "Add node 'y' cannot have 1 inputs"),
        ("y = Concat(x, x)", "Concat node 'y' lacks its attribute 'axis'"),
        ("y = Relu<alpha=1.0>(x)", "Relu node 'y' cannot have the attribute 'alpha'"),
        ("y = Softmax<axis=1.0>(x)", "Softmax node 'y'.*'axis' must be of type INT"),
        ("s = Shape(x) y = Add(x, s)", "Add node 'y'.*one element type, not float32 and int64"),
        ("y = Reshape(x, x)", "Reshape node 'y'.*'shape' cannot have the element type float32"),
        ("y = ArgMax<keepdims=2>(x)", r"ArgMax node 'y'.*'keepdims' is 2, not one of \[0, 1\]"),
        ('y = Gelu<approximate="erf">(x)', "Gelu node 'y'.*'approximate' is 'erf'"),
        ("y = Cast<to=999>(x)", "Cast node 'y'.*999"),
    ],
)
def test_a_malformed_graph(nodes, cause):
    assert_rejected(build_model(f"(float[2] x) => (float[] y) {{ {nodes} }}"), cause)


def test_nodes_in_any_order():
    model = build_model("(float[2] x) => (float[] y) { y = Add(a, b) b = Neg(a) a = Relu(x) }")
    assert opweld.InferenceSession(model).run(None, {"x": [1, 2]})[0].tolist() == [0, 0]


@pytest.mark.parametrize(
    "fields",
    [
        {"dims": [600], "raw_data": bytes(2399)},
        {"dims": [600], "raw_data": bytes(8)},
        {"dims": [600], "float_data": [1, 2]},
        {"dims": [600]},
        {"dims": [-1], "float_data": [1, 2]},
        {"dims": [2**62, 4], "raw_data": bytes(2000)},
        {"dims": [2**32, 2**32]},
        {"dims": [2**62, 0, 2**62], "raw_data": bytes(2000)},
        {"dims": [2**40], "raw_data": bytes(8), "data_type": TensorProto.INT4},
        {"dims": [600], "raw_data": bytes(8), "data_type": TensorProto.INT4},
        {"dims": [2], "raw_data": bytes(8), "data_type": 999},
    ],
)
def test_tensor_data_size_mismatch(fields):
    assert_rejected(make_add_model(TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT} | fields)), "tensor 'w'")


@pytest.mark.parametrize(("size", "index", "cause"), [(5, 5, "do not fit"), (2**40, 0, "more than")])
def test_a_bad_sparse_tensor(size, index, cause):
    model = build_model("(float[n] x) => (float[] y) { y = Add(x, w) }")
    values, indices = onnx.numpy_helper.from_array(WEIGHTS[:1], "w"), onnx.numpy_helper.from_array(np.array([index]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [size]))
    assert_rejected(model, f"sparse tensor 'w'.*{cause}")


@pytest.mark.parametrize(
    ("location", "entries", "cause"),
    [
        ("absent", {}, "No such file"),
        ("", {}, "not a regular file"),
        ("../outside", {}, "outside the model directory"),
        ("{root}/outside", {}, "outside the model directory"),
        ("link", {}, "outside the model directory"),
        ("up/outside", {}, "outside the model directory"),
        ("data", {"offset": 4, "length": 2400}, "past the end"),
        ("data", {"offset": -4}, "past the end"),
        ("data", {"offset": "four"}, "no number"),
        ("data", {"length": 8}, "needs 2400 bytes"),
    ],
)
def test_bad_external_data(tmp_path, monkeypatch, location, entries, cause):
    model = save_external_model(tmp_path / "model", location.format(root=tmp_path), **entries)
    for file in (tmp_path / "outside", model.parent / "data"):
        WEIGHTS.tofile(file)
    (model.parent / "link").symlink_to("../outside")
    (model.parent / "up").symlink_to("..")
    monkeypatch.chdir(model.parent)
    for path in (model, model.name):
        assert_rejected(path, f"tensor 'w'.*{cause}")


def test_external_data_of_a_model_given_as_bytes(tmp_path):
    assert_rejected(save_external_model(tmp_path, "data").read_bytes(), "pass its path")


def test_unaligned_external_data_in_a_subdirectory(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "more/dätä").write_bytes(b"odd" + WEIGHTS.tobytes())
    assert_adds_the_weights(save_external_model(tmp_path, "more/dätä", offset=3))


def test_a_hugging_face_cache(tmp_path):
    save_external_model(tmp_path / "blobs", "model.onnx_data").rename(tmp_path / "blobs/1a")
    WEIGHTS.tofile(tmp_path / "blobs/2b")
    snapshot = tmp_path / "snapshots/3c/onnx"
    snapshot.mkdir(parents=True)
    (snapshot / "model.onnx").symlink_to("../../../blobs/1a")
    (snapshot / "model.onnx_data").symlink_to("../../../blobs/2b")
    assert_adds_the_weights(snapshot / "model.onnx")


def make_nested_model(depth):
    nodes = f"y{depth} = Neg(x)"
    for level in reversed(range(depth)):
        nodes = f"""y{level} = If<then_branch = a() => (float[] y{level + 1}) {{ {nodes} }},
            else_branch = b() => (float[] e{level}) {{ e{level} = Abs(x) }}>(c)"""
    return build_model(f"(float[2] x, bool c) => (float[] y0) {{ {nodes} }}")


def test_the_limit_on_nesting():
    (y,) = opweld.InferenceSession(make_nested_model(MAX_NESTING)).run(None, {"x": [1, 2], "c": True})
    assert y.tolist() == [-1, -2]
    assert_rejected(make_nested_model(MAX_NESTING + 1), f"nested more than {MAX_NESTING} deep")


@pytest.mark.parametrize(
    ("bodies", "cause"),
    [
        (["y = own.F0(x)"], "calls itself"),
        ([f"a = own.F{index + 1}(x) y = own.F{index + 1}(a)" for index in range(40)] + ["y = Neg(x)"], "limits are"),
    ],
)
def test_function_inlining_is_bounded(bodies, cause):
    model = build_model("(float[2] x) => (float[] y) { y = own.F0(x) }")
    header = '<domain: "own", opset_import: ["" : 17, "own" : 1]>'
    texts = (f"{header} F{index} (x) => (y) {{ {body} }}" for index, body in enumerate(bodies))
    model.functions.extend(map(onnx.parser.parse_function, texts))
    assert_rejected(model, cause)


def make_doubling_nodes(first, step, count):
    return first + "".join(f" v{index + 1} = {step.format(f'v{index}')}" for index in range(count))


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("big = Constant<value_ints=[1000000,1000000]>() v40 = ConstantOfShape(big)", "out of memory"),
        ("big = Constant<value_ints=[4294967296,4294967296]>() v40 = ConstantOfShape(big)", "overflows"),
        ("big = Constant<value_ints=[4611686018427387904]>() v40 = Tile(x, big)", "Tile node 'v40'"),
        ("a = Constant<value_float=1.0>() b = Constant<value_float=1e15>() v40 = Range(a, b, a)", "Range node 'v40'"),
        (make_doubling_nodes("v0 = Constant<value_floats=[1.0]>()", "Concat<axis=0>({0}, {0})", 40), "out of memory"),
    ],
)
def test_constants_too_large_to_fold_load_and_fail_when_run(nodes, cause):
    session = opweld.InferenceSession(build_model(f"(float[1] x) => (float[] y) {{ {nodes} y = Add(x, v40) }}"))
    with pytest.raises(opweld.RunError, match=cause):
        session.run(None, {"x": [1]})


def test_total_folded_size_is_bounded():
    fills = " ".join(
        f"c{index} = ConstantOfShape<value=float[1] {{{index}}}>(s) v{index + 1} = Max(v{index}, c{index})"
        for index in range(300)
    )
    model = build_model(f"(float[1] v0) => (float[] v300) <int64[1] s = {{1000000}}> {{ {fills} }}")
    assert "max_total_elements" in str(opweld.InferenceSession(model).explain().to_dict())


@pytest.mark.parametrize("step", ["Mul({0}, {0})", "Add({0}, {0})"])
def test_symbolic_expression_size_is_bounded(step):
    nodes = make_doubling_nodes("s = Shape(x) one = Constant<value_int=1>() v0 = Sub(s, one)", step, 200)
    session = opweld.InferenceSession(build_model(f"(float[n] x) => (int64[] v200) {{ {nodes} }}"))
    assert session.run(None, {"x": [7]})[0].tolist() == [0]
