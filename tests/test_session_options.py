"""ONNX Runtime's session options that decide what loads, with ONNX Runtime as the oracle."""

import pickle

import numpy as np
import onnx
import onnxruntime
import pytest

import opweld

DIRECTORY_KEY = "session.model_external_initializers_file_folder_path"
STORED, SUPPLIED = np.random.default_rng(0).normal(size=(2, 24, 16)).astype(np.float32)
FEEDS = {"x": np.random.default_rng(1).normal(size=(3, 24)).astype(np.float32)}
ENGINES = pytest.mark.parametrize("engine", [opweld, onnxruntime], ids=["opweld", "onnxruntime"])


def make_model(location=None):
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        g (float[n, 24] x) => (float[n, 16] y) { y = MatMul(x, W) }""")
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    model.graph.initializer.append(onnx.numpy_helper.from_array(STORED, "W"))
    if location:
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
        model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


def create_options(engine, key, value):
    options = engine.SessionOptions()
    options.add_session_config_entry(key, str(value))
    return options


def assert_uses_weights(session, weights):
    copies = [pickle.loads(pickle.dumps(session))] if isinstance(session, opweld.InferenceSession) else []
    for item in session, *copies:
        np.testing.assert_allclose(item.run(None, FEEDS)[0], FEEDS["x"] @ weights, atol=1e-5)


@ENGINES
@pytest.mark.parametrize("from_bytes", [False, True])
@pytest.mark.parametrize("location", ["nested/w", "./nested/w", "nested/../link", "../data/link"])
def test_the_configured_directory_holds_the_external_data(engine, from_bytes, location, tmp_path, monkeypatch):
    (tmp_path / "data/nested").mkdir(parents=True)
    STORED.tofile(tmp_path / "data/nested/w")
    (tmp_path / "data/link").symlink_to("nested/w")
    (tmp_path / "alias").symlink_to("data")
    (tmp_path / "model.onnx").write_bytes(make_model(location))
    monkeypatch.chdir(tmp_path)
    model = make_model(location) if from_bytes else "model.onnx"
    session = engine.InferenceSession(model, create_options(engine, DIRECTORY_KEY, "alias"))
    monkeypatch.chdir(tmp_path / "data")
    assert_uses_weights(session, STORED)
    (tmp_path / "data/nested/w").unlink()
    assert_uses_weights(session, STORED)


@pytest.mark.parametrize("location", ["../w", "link"])
def test_external_data_cannot_leave_the_configured_directory(location, tmp_path):
    (tmp_path / "data").mkdir()
    STORED.tofile(tmp_path / "w")
    (tmp_path / "data/link").symlink_to("../w")
    with pytest.raises(opweld.ModelError, match="is outside"):
        opweld.InferenceSession(make_model(location), create_options(opweld, DIRECTORY_KEY, tmp_path / "data"))


@ENGINES
@pytest.mark.parametrize("method", ["initializer", "external_initializers", "files_in_memory"])
def test_the_options_supply_weights(engine, method):
    options, weights = engine.SessionOptions(), SUPPLIED.copy()
    value = engine.OrtValue.ortvalue_from_numpy(weights)
    if method == "initializer":
        options.add_initializer("W", value)
    elif method == "external_initializers":
        options.add_external_initializers(["W"], [value])
    else:
        buffer = weights.reshape(-1).view(np.uint8)
        options.add_external_initializers_from_files_in_memory(["w"], [buffer], [weights.nbytes])
    session = engine.InferenceSession(make_model(None if method == "initializer" else "./w"), options)
    if engine is opweld:
        weights.fill(0)  # the session and its pickle have their own copy
    assert_uses_weights(session, SUPPLIED)


@pytest.mark.parametrize(
    ("name", "weights", "message"),
    [
        ("W", SUPPLIED.T, r"expected float32\[24, 16\]"),
        ("W", SUPPLIED.astype(float), "float64"),
        ("V", SUPPLIED, "'V'"),
    ],
)
def test_supplied_weights_must_match_the_model(name, weights, message):
    options = opweld.SessionOptions()
    options.add_external_initializers([name], [weights])
    with pytest.raises(opweld.OptionError, match=message):
        opweld.InferenceSession(make_model(), options)


@ENGINES
@pytest.mark.parametrize("thread_count", [-1, -7])
def test_negative_thread_counts_and_sizes_select_the_default(engine, thread_count):
    options = engine.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = thread_count
    options.add_free_dimension_override_by_name("n", -1)
    session = engine.InferenceSession(make_model(), options)
    assert session.get_session_options().intra_op_num_threads == thread_count
    assert_uses_weights(session, STORED)


@ENGINES
def test_a_dimension_is_fixed_by_its_denotation(engine):
    options = engine.SessionOptions()
    options.add_free_dimension_override_by_denotation("data_batch", 3)
    assert engine.InferenceSession(make_model(), options).get_inputs()[0].shape == [3, 24]


@pytest.mark.parametrize(
    ("key", "value"),
    [("session.load_model_format", "ORT"), ("session.save_model_format", "ORT"), ("session.gqa_value_layout", "BNHS")],
)
def test_unsupported_config_entries_are_refused(key, value):
    with pytest.raises(opweld.OptionError, match=key):
        opweld.InferenceSession(make_model(), create_options(opweld, key, value))


def test_an_ignored_entry_that_changes_results_warns():
    with pytest.warns(UserWarning, match="enable_gelu_approximation=1 has no effect"):
        opweld.InferenceSession(make_model(), create_options(opweld, "optimization.enable_gelu_approximation", 1))


def test_the_optimized_model_uses_the_configured_data_file(tmp_path):
    options = create_options(opweld, "session.optimized_model_external_initializers_file_name", "out.data")
    options.optimized_model_filepath = tmp_path / "out.onnx"
    opweld.InferenceSession(make_model(), options)
    assert (tmp_path / "out.data").stat().st_size == STORED.nbytes
    assert_uses_weights(onnxruntime.InferenceSession(tmp_path / "out.onnx"), STORED)


def test_the_ort_format_is_refused_with_the_file_to_use(tmp_path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(path := tmp_path / "model.ort")
    onnxruntime.InferenceSession(make_model(), options)
    for model in path, path.read_bytes():
        with pytest.raises(opweld.ModelError, match=r"load the \.onnx file"):
            opweld.InferenceSession(model)


@pytest.mark.parametrize("name", ["out.ort", "out.ORT"])
def test_no_file_named_ort_is_written(name, tmp_path):
    with pytest.raises(opweld.OptionError, match=r"'out\.onnx'"):
        opweld.optimize(make_model(), tmp_path / name)
    with pytest.raises(opweld.OptionError, match=r"'out\.onnx'"):
        opweld.InferenceSession(make_model(), opweld.SessionOptions(optimized_model_filepath=tmp_path / name))
    assert not list(tmp_path.iterdir())


@ENGINES
def test_legacy_layer_normalization_ignores_unknown_attributes(engine):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 12]>
        g (float[1, 2] x) => (y) <float[2] scale = {1, 3}> { y = LayerNormalization<eps = 5.0>(x, scale) }""")
    (output,) = engine.InferenceSession(model.SerializeToString()).run(None, {"x": np.float32([[2, 4]])})
    np.testing.assert_allclose(output, [[-1, 3]], rtol=1e-4)
