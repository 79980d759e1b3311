"""Sessions in a long-running server: concurrency, fork, memory and model files."""

import gc
import multiprocessing
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
from resource_limits import SANITIZED, read_status_bytes, run_python
from small_models import CONVOLUTIONAL, ENCODER, build_model, make_images, make_tokens

import opweld
from opweld.formats.source import Source
from opweld.plugins.discovery import Plugin
from opweld.plugins.selection import select
from opweld.session.compiler import Compiler
from opweld.session.loading import load_graph
from opweld.session.resources import count_available_cores, get_memory_limit, resolve_thread_count

MODELS = {
    "encoder": (ENCODER, lambda seed: make_tokens(1 + seed % 7, 1 + seed % 61, seed)),
    "convolutional": (CONVOLUTIONAL, lambda seed: make_images(1 + seed % 2, 4 + seed % 37, 4 + seed % 29, seed)),
}


def make_options(**settings):
    return opweld.SessionOptions(intra_op_num_threads=2, **settings)


@pytest.fixture(params=[(model, passes) for model in MODELS for passes in ("default", "onednn")], ids="-".join)
def session_and_request_factory(request):
    """A session, and the function from a seed to a request."""
    text, feeds = MODELS[request.param[0]]
    return opweld.InferenceSession(build_model(text), make_options(pass_set=request.param[1])), feeds


# A request runs on one thread while others have the cores, and oneDNN's last bit depends on its number of threads.
@pytest.mark.parametrize(
    ("pass_set", "threads", "tolerance"), [("default", 2, 0), ("onednn", 1, 0), ("onednn", 2, 1e-5)]
)
@pytest.mark.parametrize("model", MODELS)
def test_concurrent_outputs_equal_sequential_outputs(model, pass_set, threads, tolerance):
    text, feeds = MODELS[model]
    session = opweld.InferenceSession(build_model(text), opweld.SessionOptions(threads, pass_set))
    seeds = [*range(40)] * 4  # more shapes than a kernel caches
    with ThreadPoolExecutor(8) as pool:
        concurrent_outputs = list(pool.map(lambda seed: session.run(None, feeds(seed)), seeds))
    for outputs, sequential_outputs in zip(
        concurrent_outputs, [session.run(None, feeds(seed)) for seed in range(40)] * 4, strict=True
    ):
        for actual, expected in zip(outputs, sequential_outputs, strict=True):
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * abs(expected).max(), strict=True)


@pytest.mark.filterwarnings("ignore:.*would run in Python")
def test_threads_load_and_run_python_kernels_at_once():
    model = build_model("(float[n,3,3] x) => (float[] y) { a = Relu(x) d = Det(a) y = Neg(d) }")
    shared = opweld.InferenceSession(model)

    def compute_determinant(scale):
        session = shared if scale % 2 else opweld.InferenceSession(model)
        return session.run(None, {"x": scale * np.eye(3, dtype=np.float32)[None]})[0].item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(compute_determinant, range(32))) == pytest.approx(
            [-(scale**3) for scale in range(32)], rel=1e-5
        )


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Identity(x) z = Identity(x)",
        "y = Relu(x) z = Identity(y)",
        "y = Identity(W) z = Transpose(W)",
        "y = Flatten<axis=0>(x) z = Transpose(x)",
        "a = Flatten(x) y = Softmax(a) z = Add(a, W)",
        "y = Neg(x) z = Flatten<axis=0>(y)",
        "y = Dropout(x) z = Cast<to=1>(x)",
        "s = SequenceConstruct(x, W) i = Constant<value_int=1>() y = SequenceAt(s, i) z = Identity(x)",
    ],
)
def test_inputs_are_unchanged_and_outputs_alias_nothing(nodes):
    session = opweld.InferenceSession(
        build_model(f"(float[30,40] x, float[30,40] W) => (float[] y, float[] z) {{{nodes}}}")
    )
    original = np.random.default_rng(0).standard_normal((30, 40), np.float32)
    x = original.copy()
    y, z = session.run(None, {"x": x})
    expected = [y.copy(), z.copy()]
    y[...] = 7
    np.testing.assert_equal(z, expected[1])
    z[...] = 7
    np.testing.assert_equal(x, original)
    np.testing.assert_equal(session.run(None, {"x": x}), expected)


@pytest.mark.parametrize("name", MODELS)
def test_outputs_outlive_later_runs_and_the_session(name):
    text, feeds = MODELS[name]
    session, request = opweld.InferenceSession(build_model(text)), feeds(50)
    outputs = session.run(None, request)
    copies = [output.copy() for output in outputs]
    np.testing.assert_equal(request, feeds(50))
    session.run(None, feeds(51))
    del session
    gc.collect()
    opweld.InferenceSession(build_model(text)).run(None, feeds(52))
    np.testing.assert_equal(outputs, copies)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_forked_after_a_run_works_on_all_its_threads(session_and_request_factory):
    session, feeds = session_and_request_factory
    # A batch of 64 copies of each model's largest request has enough work for two threads on any CPU.
    request = {name: np.concatenate([x] * 64) for name, x in feeds(-1 % (2 * 7 * 29 * 37 * 61)).items()}
    expected = session.run(None, request)

    def run_in_child():
        np.testing.assert_equal(session.run(None, request), expected)
        sys.exit(len(os.listdir("/proc/self/task")) < 2)

    process = multiprocessing.get_context("fork").Process(target=run_in_child, daemon=True)
    process.start()
    process.join(120)
    assert process.exitcode == 0
    np.testing.assert_equal(session.run(None, request), expected)


def test_default_thread_count_follows_the_affinity():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        assert resolve_thread_count(opweld.SessionOptions()) == 1
    finally:
        os.sched_setaffinity(0, cores)
    assert resolve_thread_count(opweld.SessionOptions()) == count_available_cores()


@pytest.mark.parametrize(
    ("groups", "files", "cores", "memory"),
    [
        ("0::/", {"cpu.max": "350000 100000", "memory.max": "1000"}, 3, 1000),
        ("0::/", {"cpu.max": "20000 100000", "memory.max": "max"}, 1, None),
        ("0::/", {"cpu.max": "max 100000"}, 64, None),
        ("0::/pod/app", {"pod/cpu.max": "200 100", "pod/app/cpu.max": "800 100", "pod/app/memory.max": "9"}, 2, 9),
        (
            "4:memory:/docker/1a\n3:cpuset:/\n2:cpu,cpuacct:/docker/1a",
            {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100", "memory/memory.limit_in_bytes": "5"},
            4,
            5,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 64, None),
        ("", {}, 64, None),
    ],
)
def test_cgroup_limits(tmp_path, monkeypatch, groups, files, cores, memory):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    for name, text in [("proc/self/cgroup", groups), *((f"sys/fs/cgroup/{name}", files[name]) for name in files)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text and f"{text}\n")
    assert count_available_cores(tmp_path) == cores
    assert get_memory_limit(tmp_path) == (memory or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"))


def count_threads_in_state(state):
    stats = (path.read_text() for path in Path("/proc/self/task").glob("*/stat"))
    return sum(text.rpartition(")")[2].split()[0] == state for text in stats)


def measure_idle_cpu_time():
    session = opweld.InferenceSession(build_model(ENCODER), make_options())
    session.run(None, make_tokens(8, 100))
    while count_threads_in_state("R") > 1:
        time.sleep(0.05)
    before = time.process_time() - time.thread_time()
    time.sleep(0.2)
    print(time.process_time() - time.thread_time() - before)


def test_an_idle_session_uses_no_cpu():
    assert float(run_python("-c", f"import {Path(__file__).stem} as t; t.measure_idle_cpu_time()")) < 0.01


def count_new_threads():
    session = opweld.InferenceSession(build_model("(float[n] x) => (float[] y) { y = Tanh(x) }"), make_options())
    before = len(os.listdir("/proc/self/task"))
    for size in (40_000, 4_000_000):
        for _ in range(3):
            session.run(None, {"x": np.ones(size, np.float32)})
        print(len(os.listdir("/proc/self/task")) > before)


def test_only_a_long_request_gets_workers():
    assert run_python("-c", f"import {Path(__file__).stem} as t; t.count_new_threads()").split() == [
        "False",
        "True",
    ]


def run_distinct_shapes(pass_set):
    text = """(float[rows,8] x, float[8,4] W, float[4] B) => (float[] y)
        { m = MatMul(x, W) a = Add(m, B) t = Transpose(a) y = MatMul(t, x) }"""
    session = opweld.InferenceSession(
        build_model(text), opweld.SessionOptions(intra_op_num_threads=1, pass_set=pass_set)
    )
    x = np.ones((10_000, 8), np.float32)
    for rows in range(len(x), 0, -1):
        session.run(None, {"x": x[:rows]})
        if rows == 8000:  # the caches are full
            before = read_status_bytes("VmRSS")
    print(read_status_bytes("VmRSS") - before)


@pytest.mark.skipif(SANITIZED, reason="the sanitizer holds freed memory back")
@pytest.mark.parametrize("pass_set", ["default", "onednn"])
def test_memory_is_bounded_over_distinct_shapes(pass_set):
    """In a new process, since the holes that other tests leave in the heap count as growth once they are used."""
    assert int(run_python("-c", f"import test_service as t; t.run_distinct_shapes({pass_set!r})")) < 8 * 2**20


@pytest.mark.skipif(SANITIZED, reason="the sanitizer holds freed memory back")
def test_deleted_session_releases_memory_and_files(tmp_path):
    onnx.save(
        build_model("(float[n,1000] x, float[1000,2000] W) => (float[] y) { y = MatMul(x, W) }"), tmp_path / "m.onnx"
    )
    usage = []
    for _ in range(8):
        opweld.InferenceSession(tmp_path / "m.onnx").run(None, {"x": np.ones((1, 1000), np.float32)})
        gc.collect()
        usage.append((read_status_bytes("VmRSS"), len(os.listdir("/proc/self/fd"))))
    assert usage[-1][0] - usage[1][0] < 8 * 2**20
    assert usage[-1][1] == usage[1][1]


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("pass_set", ["default", "onednn", "none"])
@pytest.mark.parametrize("name", MODELS)
def test_overwriting_the_file_changes_nothing(tmp_path, name, pass_set, external):
    text, feeds = MODELS[name]
    onnx.save(
        build_model(text), tmp_path / "model.onnx", save_as_external_data=external, location="data", size_threshold=0
    )
    expected = opweld.InferenceSession(build_model(text), make_options(pass_set=pass_set)).run(None, feeds(9))
    session = opweld.InferenceSession(tmp_path / "model.onnx", make_options(pass_set=pass_set))
    for size_factor in (1, 0):
        for file in tmp_path.iterdir():
            file.write_bytes(b"\xff" * file.stat().st_size * size_factor)
        np.testing.assert_equal(session.run(None, feeds(9)), expected)
    assert "steps" in str(session.explain())


def test_overwriting_the_file_does_not_reach_a_python_kernel(tmp_path):
    @opweld.kernel("MatMul", priority=1000)
    def retain_weights(node):
        weights = node.input(1).known_constant()
        return lambda x, _: x @ weights

    onnx.save(
        build_model("(float[2,40] x, float[40,50] W) => (float[] y) { y = MatMul(x, W) }"), tmp_path / "model.onnx"
    )
    options = opweld.SessionOptions(pass_set="none")
    compiler = Compiler(options, select(options, [Plugin("keeping", [], [], [retain_weights])]))
    program = compiler.compile(load_graph(Source(tmp_path / "model.onnx"), compiler))
    assert [step.kernel for step in compiler.report.steps] == ["retain_weights"]
    expected = program.run([np.ones((2, 40), np.float32)])
    (tmp_path / "model.onnx").write_bytes(bytes((tmp_path / "model.onnx").stat().st_size))
    np.testing.assert_equal(program.run([np.ones((2, 40), np.float32)]), expected)
