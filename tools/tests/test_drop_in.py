"""The same program, run on opweld and on ONNX Runtime."""

import copy
import json
import multiprocessing
import os
import pickle
import queue
import shutil
import threading
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import opweld

MODEL = """
<ir_version: 10, opset_import: ["": 18], producer_name: "maker", domain: "shop", model_version: 7,
 doc_string: "sells", metadata_props: ["labels": "a,b"]>
main (float[batch, 3] x, float scale, float[2] bias) => (float[batch, 2] y, int64[batch] best)
<float[3, 2] w = {1, -2, 3, 4, -5, 6}, float[2] bias = {0.5, -0.5}> {
    product = MatMul(x, w)
    biased = Add(product, bias)
    y = Mul(biased, scale)
    best = ArgMax<axis = 1, keepdims = 0>(y)
}"""
X = np.arange(15, dtype=np.float32).reshape(5, 3)
FEEDS = {"x": X, "scale": np.array(2, np.float32)}
Y = (X @ [[1, -2], [3, 4], [-5, 6]] + [0.5, -0.5]) * 2
OTHER_BIAS = FEEDS | {"bias": np.array([1.5, 0.5], np.float32)}


@pytest.fixture
def path(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def serialize_graph(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> g {text}').SerializeToString()


def run_typical_program(ort, path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort.InferenceSession(str(path), sess_options=options, providers=[("CPUExecutionProvider", {})])
    run_options = ort.RunOptions()
    run_options.add_run_config_entry("some.key", "1")
    meta = session.get_modelmeta()
    node_args = session.get_inputs() + session.get_overridable_initializers() + session.get_outputs()
    return {
        "arguments": [(item.name, item.type, item.shape) for item in node_args],
        "meta": [meta.producer_name, meta.graph_name, meta.domain, meta.description, meta.graph_description],
        "more": [meta.version, meta.custom_metadata_map],
        "providers": [session.get_providers(), session.get_provider_options(), ort.get_device()],
        "available": "CPUExecutionProvider" in ort.get_available_providers(),
        "entry": session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning"),
        "all": [item.tolist() for item in session.run(None, FEEDS)],
        "named": [item.tolist() for item in session.run(["best", "y"], FEEDS, run_options)],
        "overridden": session.run(output_names=["y"], input_feed=OTHER_BIAS)[0].tolist(),
        "afterwards": session.run([], FEEDS)[0].tolist(),
        "no profile": session.end_profiling(),
    }


def run_with_binding(ort, path):
    session = ort.InferenceSession(path)
    value = ort.OrtValue.ortvalue_from_numpy(X.copy())
    target = ort.OrtValue.ortvalue_from_shape_and_type([5, 2], np.float32)
    binding = session.io_binding()
    binding.bind_ortvalue_input("x", value)
    binding.bind_cpu_input("scale", np.array(2, np.float32))
    binding.bind_output("best")
    binding.bind_ortvalue_output("y", target)
    value.update_inplace(-X)
    session.run_with_iobinding(binding)
    (y,) = session.run_with_ort_values(["y"], {"x": value, "scale": ort.OrtValue.ortvalue_from_numpy(FEEDS["scale"])})
    copied = [item.tolist() for item in binding.copy_outputs_to_cpu()]
    return copied, target.numpy().tolist(), y.numpy().tolist(), y.shape(), y.data_type(), y.device_name()


def run_with_fixed_dimension(ort, path):
    options = ort.SessionOptions()
    options.add_free_dimension_override_by_name("batch", 5)
    session = ort.InferenceSession(path, options)
    return session.get_inputs()[0].shape, session.run(["y"], FEEDS)[0].tolist()


def run_with_raw_pointers(ort, path):
    session, x, y, scale = ort.InferenceSession(path), X.copy(), np.zeros((5, 2), np.float32), FEEDS["scale"]
    binding = ort.IOBinding(session)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_input("scale", "cpu", 0, onnx.TensorProto.FLOAT, [], scale.ctypes.data)
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_output("best")
    x *= -3
    session.run_with_iobinding(binding, ort.RunOptions())
    bound, best = binding.get_outputs()
    del session, binding
    return y.tolist(), bound.data_ptr() == y.ctypes.data, isinstance(best, ort.OrtValue), best.numpy().tolist()


def run_with_numpy_options(ort, path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = np.int64(1)
    options.add_free_dimension_override_by_name("batch", np.int32(5))
    session = ort.InferenceSession(path, options)
    threads = session.get_session_options().intra_op_num_threads
    return repr(threads), session.get_outputs()[0].shape, session.run(None, FEEDS)[0].tolist()


def run_with_aliased_state(ort, _path):
    session = ort.InferenceSession(serialize_graph("(float[2,3] state) => (next) { next = Neg(state) }"))
    state, binding = ort.OrtValue.ortvalue_from_numpy(X[:2].copy()), session.io_binding()
    binding.bind_ortvalue_input("state", state)
    binding.bind_ortvalue_output("next", state)
    for _ in range(3):
        session.run_with_iobinding(binding)
    return state.numpy().tolist()


def run_with_nonscalar_feeds(ort, _path):
    session = ort.InferenceSession(serialize_graph("(float[2] x, float k) => (y, z) { y = Mul(x, k) z = Neg(k) }"))
    scalars = np.array(3, np.float32), np.float32([3]), np.float32([[3]]), np.float32([3, 4])
    return [[y.tolist() for y in session.run(None, {"x": X[1, :2], "k": k})] for k in scalars]


def run_with_missing_strings(ort, _path):
    session = ort.InferenceSession(serialize_graph("(string[n,2] x) => (y) { y = Transpose(x) }"))
    columns = np.array([["a", "b"], ["c", "d"]], object), np.array([["a", None], [np.nan, 3]], object)
    return [session.run(None, {"x": x})[0].tolist() for x in (*columns, np.array([["é", ""]]))]


def get_inferred_shapes(ort, _path):
    text = """(float[n,4] x, int64[k] i) => (y, float[a,b] z, float[p,q] w, u, v) {
        y = Gather(x, i) z = Neg(x) w = Concat<axis=0>(x, x) u = Shape(x) v = NonZero(x) }"""
    return [(item.type, item.shape) for item in ort.InferenceSession(serialize_graph(text)).get_outputs()]


def run_with_seeds(ort, _path):
    draws = []
    for seed in 7, 7, 8:
        ort.set_seed(seed)
        text = "(float[5,3] x) => (y, z) { y = RandomNormalLike(x) z = RandomNormalLike(x) }"
        session = ort.InferenceSession(serialize_graph(text))
        draws.append([y.tolist() for _ in range(2) for y in session.run(None, {"x": X})])
    return draws[0] == draws[1], draws[0] == draws[2], len(set(map(str, draws[0])))


def run_and_terminate(ort, _path):
    text = """(float[5,3] x, int64 n, bool go) => (y) { y = Loop<body = step(int64 i, bool c, float[5,3] a)
        => (bool d, float[5,3] b) { d = Identity(c) b = Sin(a) }>(n, go, x) }"""
    session, options = ort.InferenceSession(serialize_graph(text)), ort.RunOptions()
    feeds = {"x": X, "n": np.array(2**40), "go": np.array(True)}
    threading.Timer(0.05, setattr, (options, "terminate", True)).start()
    with pytest.raises(Exception, match="terminate"):
        session.run(None, feeds, options)
    options.terminate = False
    return session.run(None, feeds | {"n": np.array(0)}, options)[0].tolist()


@pytest.mark.parametrize(
    "program",
    [
        run_typical_program,
        run_with_binding,
        run_with_raw_pointers,
        run_with_aliased_state,
        run_with_fixed_dimension,
        run_with_numpy_options,
        run_with_nonscalar_feeds,
        run_with_missing_strings,
        get_inferred_shapes,
        run_with_seeds,
        run_and_terminate,
    ],
)
def test_direct_and_routed_sessions_match_onnxruntime(program, path, monkeypatch):
    monkeypatch.setattr("opweld.session.seeding._seed", None)  # restored afterwards
    expected = program(onnxruntime, path)
    assert program(opweld, path) == expected
    with opweld.replace_onnxruntime() as route:
        assert program(onnxruntime, path) == expected
    assert {decision.engine for decision in route.decisions} == {"opweld"}


def test_a_relative_pass_set_outlives_the_working_directory(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    Path("set.toml").write_text('extends = "none"')
    session = opweld.InferenceSession(path, opweld.SessionOptions(pass_set="set.toml"))
    monkeypatch.chdir("/")
    for candidate in session, pickle.loads(pickle.dumps(session)):
        np.testing.assert_array_equal(candidate.run(["y"], OTHER_BIAS)[0], Y + 2)
        assert "MatMul" in [step.op for step in candidate.explain().steps]


@pytest.mark.parametrize("scale", [2, 2.0, np.float32(2), np.array(2, np.float32)])
@pytest.mark.parametrize(
    "x",
    [
        X.tolist(),
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        X[::-1].copy()[::-1],
        X.astype(">f4"),
        np.frombuffer(b"_" + X.tobytes(), np.float32, offset=1).reshape(5, 3),
    ],
    ids=["list", "transposed", "strided", "reversed", "big-endian", "read-only and unaligned"],
)
def test_input_layouts_and_python_types(path, x, scale):
    np.testing.assert_array_equal(opweld.InferenceSession(path).run(["y"], {"x": x, "scale": scale})[0], Y)


def test_other_devices_fall_back_on_the_cpu(path, recwarn):
    opweld.InferenceSession(path, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert not recwarn
    with pytest.warns(UserWarning, match="not on CUDAExecutionProvider"):
        assert opweld.InferenceSession(path, None, ["CUDAExecutionProvider"]).get_providers() == [
            "CPUExecutionProvider"
        ]


def test_disabling_optimization_leaves_the_nodes(path):
    options = opweld.SessionOptions(graph_optimization_level=opweld.GraphOptimizationLevel.ORT_DISABLE_ALL)
    steps = opweld.InferenceSession(path, options).explain().steps
    assert [step.op for step in steps] == ["MatMul", "Add", "Mul", "ArgMax"]


def test_invalid_arguments_are_named_in_errors(path):
    session = opweld.InferenceSession(path)
    with pytest.raises(AttributeError, match="intra_op_threads"):
        opweld.SessionOptions().intra_op_threads = 2
    with pytest.raises(opweld.OptionError, match=r"must be an opweld\.SessionOptions"):
        opweld.InferenceSession(path, onnxruntime.SessionOptions())
    with pytest.raises(opweld.RunError, match="terminate"):
        session.run(None, FEEDS, opweld.RunOptions(terminate=True))
    with pytest.raises(opweld.OptionError, match="raw pointer"):
        session.io_binding().bind_output("y", buffer_ptr=X.ctypes.data)


def test_run_async_reports_results_and_errors(path):
    session, results = opweld.InferenceSession(path), queue.Queue()
    session.run_async(["y"], FEEDS, lambda *result: results.put(result), "first")
    outputs, user_data, error = results.get(timeout=30)
    assert (outputs[0].tolist(), user_data, error) == (Y.tolist(), "first", "")
    session.run_async(["y"], {"x": X}, lambda *result: results.put(result), None)
    assert "'scale' is missing" in results.get(timeout=30)[2]


def test_run_async_queues_and_serves_a_fork(path):
    session, results, gate = opweld.InferenceSession(path, opweld.SessionOptions(1)), queue.Queue(), threading.Event()
    before, count = threading.active_count(), 4 * os.cpu_count() + 8

    def wait_for_gate(_outputs, number, _error):
        gate.wait(30)
        results.put(number)
        raise ValueError("a failing callback blocks no other")

    for number in range(count):
        session.run_async(None, FEEDS, wait_for_gate, number)
    assert threading.active_count() - before <= max(os.cpu_count(), 2)
    time.sleep(0.05)
    if (child := os.fork()) == 0:  # while every thread is busy
        session.run_async(["y"], FEEDS, lambda outputs, *_: os._exit(int(outputs[0].tolist() != Y.tolist())), None)
        time.sleep(30)
        os._exit(2)
    gate.set()
    assert os.waitpid(child, 0)[1] == 0
    assert sorted(results.get(timeout=30) for _ in range(count)) == list(range(count))


def test_profiling_writes_a_chrome_trace(path, tmp_path):
    options = opweld.SessionOptions(enable_profiling=True, profile_file_prefix=str(tmp_path / "trace"))
    session = opweld.InferenceSession(path, options)
    for _ in range(3):
        np.testing.assert_array_equal(session.run(None, FEEDS)[0], Y)
    events = json.loads(Path(session.end_profiling()).read_text())
    runs = [event for event in events if event["name"] == "model_run"]
    steps = [event for event in events if event["cat"] == "Node"]
    assert len(runs) == 3
    assert [event["args"]["kernel"] for event in steps] == [step.kernel for step in session.explain().steps] * 3
    assert all(any(run["ts"] <= step["ts"] <= run["ts"] + run["dur"] for run in runs) for step in steps)
    del session
    assert len(list(tmp_path.glob("trace*.json"))) == 1
    opweld.InferenceSession(path, options)  # never ended
    assert len(list(tmp_path.glob("trace*.json"))) == 2


class Scorer(opweld.InferenceSession):
    def __init__(self, path):
        super().__init__(path)
        self.threshold = 3


@pytest.mark.parametrize("convert_model", [str, Path.read_bytes, onnx.load])
def test_a_session_pickles_with_its_options(path, convert_model, monkeypatch):
    monkeypatch.chdir(path.parent)
    data = pickle.dumps(opweld.InferenceSession(convert_model(Path(path.name)), opweld.SessionOptions(1, "onednn")))
    monkeypatch.chdir("/")
    session = pickle.loads(data)
    assert session.get_session_options() == opweld.SessionOptions(1, "onednn")
    np.testing.assert_array_equal(session.run(None, FEEDS)[0], Y)


def test_deepcopy_keeps_subclass_attributes(path):
    session = copy.deepcopy(Scorer(path))
    assert (type(session), session.threshold, session.run(None, FEEDS)[0].tolist()) == (Scorer, 3, Y.tolist())


@pytest.mark.no_rerun
def test_session_runs_in_a_spawned_worker(path):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply(opweld.InferenceSession(path).run, (["y"], FEEDS))[0], Y)


def test_unpickling_accepts_only_an_identical_model_file(path, tmp_path):
    data = pickle.dumps(opweld.InferenceSession(path))
    os.replace(shutil.copy(path, tmp_path / "copy.onnx"), path)
    np.testing.assert_array_equal(pickle.loads(data).run(None, FEEDS)[0], Y)
    onnx.save(onnx.parser.parse_model(MODEL.replace("-5", "-7")), path)
    os.utime(path, (0, 0))
    with pytest.raises(opweld.ModelError, match="not the model that the pickled session had loaded"):
        pickle.loads(data)


def test_a_session_outlives_its_file(path):
    session = opweld.InferenceSession(path)
    path.unlink()
    for candidate in (session, pickle.loads(pickle.dumps(session))):
        np.testing.assert_array_equal(candidate.run(None, OTHER_BIAS)[0], Y + 2)


def test_a_file_that_was_written_over_is_not_compiled_again(path):
    session = opweld.InferenceSession(path)
    path.write_bytes(b"other")
    np.testing.assert_array_equal(session.run(None, FEEDS)[0], Y)
    with pytest.raises(opweld.ModelError, match="has changed"):
        session.run(None, OTHER_BIAS)
