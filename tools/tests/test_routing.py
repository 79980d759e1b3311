"""`replace_onnxruntime`: what a routed session looks like, and which engine gets a model."""

import copy
import pickle
import queue
import subprocess
import sys
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import InferenceSession as ImportedEarlier
from onnxruntime.capi import onnxruntime_pybind11_state as native

import opweld

HEADER = '<ir_version: 10, opset_import: ["": 18]> g '
LOOKUP = "(int64[n] i) => (y) <float[3, 2] w = {1, 2, 3, 4, 5, 6}> { y = Gather(w, i) }"
POOL = "(float[1, 1, 2, 4] x) => (y) { y = MaxPool<kernel_shape = [2, 2]>(x) }"
FEEDS, Y = {"i": np.array([2, 0])}, [[5, 6], [1, 2]]
IMAGE = {"x": np.arange(8, dtype=np.float32).reshape(1, 1, 2, 4)}


def serialize_graph(text):
    return onnx.parser.parse_model(HEADER + text).SerializeToString()


def make_python_only_options(source):
    options = opweld.SessionOptions(pass_set="none")
    options.disabled_passes = [step.kernel for step in opweld.InferenceSession(source, options).explain().steps]
    return options


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model.onnx").write_bytes(serialize_graph(LOOKUP))
    return tmp_path / "model.onnx"


@pytest.fixture
def route():
    with opweld.replace_onnxruntime() as route:
        yield route


def test_routing_reaches_a_class_that_was_imported_earlier(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with opweld.replace_onnxruntime(opweld.SessionOptions(pass_set="onednn")) as route:
        session = ImportedEarlier(path, sess_options=options, providers=onnxruntime.get_available_providers())
    effective_options = session.get_session_options()
    assert (route.sessions, effective_options.intra_op_num_threads, effective_options.pass_set) == (1, 1, "onednn")
    assert [decision[:2] for decision in route.decisions] == [(str(path), "opweld")]
    assert session.run(["y"], FEEDS, onnxruntime.RunOptions())[0].tolist() == Y
    assert type(ImportedEarlier(path, effective_options)) is ImportedEarlier


def test_a_routed_session_is_of_both_classes(path, route):
    session = onnxruntime.InferenceSession(path)
    session.threshold = 3
    route.undo()
    session.set_providers(["CPUExecutionProvider"])
    for candidate in session, pickle.loads(pickle.dumps(session)), copy.deepcopy(session):
        assert isinstance(candidate, onnxruntime.InferenceSession) and isinstance(candidate, opweld.InferenceSession)
        assert (candidate._model_path, candidate._model_bytes, candidate.threshold) == (str(path), None, 3)
        assert [step.op for step in candidate.explain().steps] == ["Gather"]
        assert candidate.run(None, FEEDS)[0].tolist() == Y


def test_a_subclass_is_routed(path, route):
    class Doubling(onnxruntime.InferenceSession):
        def __init__(self, name):
            super().__init__(path.with_name(name), providers=["CPUExecutionProvider"])
            self._options = self._report = "its own"

        def run(self, feeds):
            return 2 * super().run(None, feeds)[0]

    session = Doubling("model.onnx")
    assert (type(session), route.sessions, (session.run(FEEDS) / 2).tolist()) == (Doubling, 1, Y)
    with pytest.raises(opweld.InputError, match="missing"):
        session.run({})


@pytest.mark.parametrize(
    ("names", "feeds", "opweld_error"),
    [
        (None, {}, opweld.InputError),
        (None, {"j": FEEDS["i"]}, opweld.InputError),
        (None, FEEDS | {"j": FEEDS["i"]}, opweld.InputError),
        (None, {"i": np.float32([1])}, opweld.InputError),
        (None, {"i": np.array([[1]])}, opweld.InputError),
        (["z"], FEEDS, opweld.InputError),
        (None, {"i": np.array([3])}, opweld.RunError),
    ],
)
def test_errors_are_instances_of_both_engines_classes(path, names, feeds, opweld_error):
    with pytest.raises(Exception) as ort_error:
        onnxruntime.InferenceSession(path).run(names, feeds)
    with opweld.replace_onnxruntime(), pytest.raises(ort_error.type) as caught:
        onnxruntime.InferenceSession(path).run(names, feeds)
    for error in caught.value, pickle.loads(pickle.dumps(caught.value)):
        assert isinstance(error, opweld_error) and isinstance(error, ort_error.type)


def test_a_model_that_neither_engine_loads(tmp_path, route, recwarn):
    for source, ort_error in (tmp_path / "absent.onnx", native.NoSuchFile), (b"text", native.InvalidProtobuf):
        with pytest.raises(ort_error) as caught:
            onnxruntime.InferenceSession(source)
        assert isinstance(caught.value, opweld.ModelError)
    assert not recwarn and not route.decisions


def test_other_session_methods_are_delegated(path, route):
    session, results = onnxruntime.InferenceSession(path), queue.Queue()
    session.run_async(None, FEEDS, lambda outputs, *_: results.put(outputs[0].tolist()), None)
    assert results.get(timeout=30) == Y
    assert (session.get_tuning_results(), len(session.get_input_memory_infos())) == ([], 1)


def test_options_with_initializers_stay_on_onnxruntime(path, route):
    weights = onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros((3, 2), np.float32))
    options = onnxruntime.SessionOptions()
    options.add_initializer("w", weights)
    with pytest.warns(UserWarning, match="add_initializer"):
        session = onnxruntime.InferenceSession(path, options)
    assert session.run(["y"], FEEDS)[0].tolist() == [[0, 0]] * 2


def test_model_with_slow_python_steps_stays_on_onnxruntime():
    options = make_python_only_options(serialize_graph(POOL))
    with opweld.replace_onnxruntime(options) as route, pytest.warns(UserWarning, match="MaxPool") as caught:
        session = onnxruntime.InferenceSession(serialize_graph(POOL))
        onnxruntime.InferenceSession(serialize_graph(LOOKUP))
    assert (type(session), route.sessions, [item.filename for item in caught]) == (ImportedEarlier, 1, [__file__])
    assert [decision.engine for decision in route.decisions] == ["onnxruntime", "opweld"]
    assert "onnxruntime, as MaxPool would run in Python" in str(route)


def test_steps_on_strings_go_to_opweld_without_a_warning(route):
    source = serialize_graph(
        '(string[n] x) => (y) { y = StringNormalizer<stopwords = ["the"], locale = "C.UTF-8">(x) }'
    )
    with warnings.catch_warnings(action="error"):
        assert onnxruntime.InferenceSession(source).run(None, {"x": ["the", "end"]})[0].tolist() == ["end"]
    assert [decision.engine for decision in route.decisions] == ["opweld"]


def test_direct_session_warns_once_about_slow_python_steps():
    pool_options, lookup_options = map(make_python_only_options, (serialize_graph(POOL), serialize_graph(LOOKUP)))
    with warnings.catch_warnings(record=True, action="always") as caught:
        session = opweld.InferenceSession(serialize_graph(POOL), pool_options)
        assert [session.run(None, IMAGE)[0].ravel().tolist() for _ in range(2)] == [[5, 6, 7]] * 2
        assert not opweld.InferenceSession(serialize_graph(LOOKUP), lookup_options).explain().steps[0].native
    assert [(item.category, item.filename) for item in caught] == [(opweld.SlowModelWarning, __file__)]


def copy_unrecorded(options):
    """Returns a copy that the route has no record of, even if an earlier test has patched SessionOptions."""
    return native.InferenceSession(options, serialize_graph(LOOKUP), False, False).session_options


@pytest.mark.parametrize("method", ["add_initializer", "add_external_initializers"])
def test_initializers_added_before_the_route_are_used(tmp_path, method):
    proto = onnx.load_from_string(serialize_graph(LOOKUP))
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.ones((3, 2), np.float32), "w"))
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    weights, options = (
        onnxruntime.OrtValue.ortvalue_from_numpy(np.full((3, 2), 7, np.float32)),
        onnxruntime.SessionOptions(),
    )
    getattr(options, method)(*(("w", weights) if method == "add_initializer" else (["w"], [weights])))
    with opweld.replace_onnxruntime(), pytest.warns(UserWarning, match="its options"):
        session = onnxruntime.InferenceSession(tmp_path / "model.onnx", copy_unrecorded(options))
    assert session.run(None, FEEDS)[0].tolist() == [[7, 7]] * 2


def test_dimension_overrides_and_config_entries_set_before_the_route_are_used(path):
    options = onnxruntime.SessionOptions()
    options.add_free_dimension_override_by_name("n", 2)
    options.add_session_config_entry("some.key", "1")
    with opweld.replace_onnxruntime() as route:
        session = onnxruntime.InferenceSession(path, copy_unrecorded(options))
    assert (route.sessions, session.get_inputs()[0].shape) == (1, [2])
    assert session.get_session_options().get_session_config_entry("some.key") == "1"


def test_external_data_directory_set_before_the_route_is_used(tmp_path, route):
    proto, options = onnx.load_from_string(serialize_graph(LOOKUP)), onnxruntime.SessionOptions()
    proto.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.full((3, 2), 7, np.float32), "w"))
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    session = onnxruntime.InferenceSession((tmp_path / "model.onnx").read_bytes(), copy_unrecorded(options))
    assert (route.sessions, session.run(None, FEEDS)[0].tolist()) == (1, [[7, 7]] * 2)


def test_a_seed_set_before_the_route_makes_draws_repeatable(route, monkeypatch):
    monkeypatch.setattr("opweld.session.seeding._seed", None)
    draws = []
    for seed in 7, 8, 7:
        native.set_seed(seed)
        session = onnxruntime.InferenceSession(serialize_graph("() => (y) { y = RandomNormal<shape = [3]>() }"))
        draws.append(session.run(None, {})[0].tolist())
    assert (route.sessions, draws[0] == draws[1], draws[0] == draws[2]) == (3, False, True)


WORKER_PROGRAM = """
import multiprocessing, sys
from concurrent.futures import ProcessPoolExecutor
import onnxruntime, opweld

if sys.argv[2] == "module" or __name__ == "__main__":
    route = opweld.replace_onnxruntime(opweld.SessionOptions(skip_padding=True))

def is_routed(path):
    return getattr(onnxruntime.InferenceSession(path).get_session_options(), "skip_padding", False)

if __name__ == "__main__":
    for _ in range(2):
        with ProcessPoolExecutor(1, multiprocessing.get_context(sys.argv[1])) as executor:
            print(executor.submit(is_routed, "model.onnx").result())
        route.undo()
"""


@pytest.mark.no_rerun
@pytest.mark.parametrize(("start_method", "scope"), [("spawn", "main"), ("forkserver", "module")])
def test_workers_inherit_the_route_until_it_is_undone(path, start_method, scope):
    path.with_name("app.py").write_text(WORKER_PROGRAM)
    output = subprocess.check_output([sys.executable, "app.py", start_method, scope], cwd=path.parent, text=True)
    assert output.split() == ["True", "False"]
