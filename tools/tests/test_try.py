"""`opweld try`, on programs that know nothing of opweld."""

import contextvars
import os
import shlex
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import onnx
import onnxruntime
import pytest

import opweld
from opweld_tools.trial import phases, shadowing, statistics, summary

MODEL = '<ir_version: 10, opset_import: ["": 18]> g (float[n] x) => (y) { y = Exp(x) }'
PROGRAM = """
import multiprocessing, os, sys
import numpy as np

def run_requests(count, session=None):
    import onnxruntime
    session = session or onnxruntime.InferenceSession("model.onnx")
    for _ in range(count):
        session.run(None, {"x": np.float32([1, 2])})
    return session

def run_worker(*arguments):
    run_requests(*arguments)
    os._exit(0)

if __name__ == "__main__":
    print("opweld" in sys.modules, sys.customized, sys.argv[1:], input())
    session = run_requests(1)
    print(type(session).__module__.split(".")[0])
    for method, arguments in ("spawn", [10]), ("forkserver", [20]), ("fork", [100, session]):
        worker = multiprocessing.get_context(method).Process(target=run_worker, args=arguments)
        worker.start()
        worker.join()
    sys.exit(3)
"""


def run_try_command(directory, *arguments):
    command = [sys.executable, "-m", "opweld", "try", "--threads", "1", *arguments]
    environment = os.environ | {"PYTHONPATH": str(directory)}
    return subprocess.run(
        command, cwd=directory, env=environment, input="typed", capture_output=True, text=True, check=False
    )


@pytest.mark.no_rerun
@pytest.mark.parametrize(
    ("flag", "engine", "empty_cell_count"), [("--", "onnxruntime", 0), ("--switch", "opweld_tools", 3)]
)
def test_a_program_and_its_workers_run_as_before(tmp_path, flag, engine, empty_cell_count):
    onnx.save(onnx.parser.parse_model(MODEL), tmp_path / "model.onnx")
    (tmp_path / "app.py").write_text(PROGRAM)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.customized = True")
    result = run_try_command(tmp_path, flag, sys.executable, "app.py", "--help")
    assert (result.returncode, result.stdout) == (3, f"False True ['--help'] typed\n{engine}\n"), result.stderr
    (row,) = [line.split() for line in result.stderr.splitlines() if line.startswith("model.onnx ")]
    assert (row[1], row.count("-")) == ("131", empty_cell_count)


@pytest.mark.no_rerun
def test_termination_signal_is_propagated(tmp_path):
    result = run_try_command(tmp_path, "sh", "-c", "kill -TERM $$")
    assert (result.returncode, "saw no session" in result.stderr) == (-signal.SIGTERM, True)


@pytest.fixture
def trial(tmp_path):
    """Starts a trial in this process, and yields its directory."""
    with shadowing.install_trial_route(tmp_path, statistics.Settings(opweld.SessionOptions(), switch=False)):
        yield tmp_path


def create_session(text=MODEL):
    return onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString())


def test_every_run_method_is_shadowed_without_changing_outputs(trial):
    session, x = create_session(), np.float32([0.125, 0.25])
    expected = session.run(None, {"x": x})[0]
    value, binding = onnxruntime.OrtValue.ortvalue_from_numpy(x), session.io_binding()
    assert session.run_with_ort_values(None, {"x": value})[0].numpy().tolist() == expected.tolist()
    binding.bind_ortvalue_input("x", value)
    binding.bind_ortvalue_output("y", value)
    session.run_with_iobinding(binding)
    assert x.tolist() == expected.tolist()
    (total,) = statistics.read_statistics(trial)
    assert (total.request_count, total.mismatch_count, total.failure_count, len(total.seconds)) == (3, 0, 0, 2)


def test_different_outputs_are_reported(trial):
    session = create_session(MODEL.replace("Exp", "RandomNormalLike"))
    session.run(None, {"x": np.zeros(50, np.float32)})
    (total,) = statistics.read_statistics(trial)
    assert (total.mismatch_count, total.max_difference > 0.5) == (1, True)
    assert "random numbers" in summary.format_advice(total)[0]


def test_a_failure_of_opweld_is_reported_without_the_request(trial, monkeypatch):
    def raise_run_error(*_):
        raise opweld.RunError("the request holds 987654")

    monkeypatch.setattr(opweld.InferenceSession, "_run", raise_run_error)
    assert create_session().run(None, {"x": np.float32([0])})[0].tolist() == [1]
    (total,) = statistics.read_statistics(trial)
    assert summary.format_advice(total) == ["Do not switch: 1 of its requests failed on opweld, with RunError."]
    assert not any(b"987654" in path.read_bytes() for path in trial.iterdir())


@pytest.mark.parametrize("reuses_outputs", [True, False])
def test_a_difference_in_output_reuse_is_reported(trial, monkeypatch, reuses_outputs):
    if not reuses_outputs:
        run = opweld.IOBinding.run
        monkeypatch.setattr(opweld.IOBinding, "run", lambda self, options: (self.bind_output("y"), run(self, options)))
    session = create_session()
    binding = session.io_binding()
    binding.bind_cpu_input("x", np.float32([0.125, 0.25]))
    binding.bind_output("y")
    for _ in range(3):
        session.run_with_iobinding(binding)
        binding.bind_ortvalue_input("x", binding.get_outputs()[0])
    (total,) = statistics.read_statistics(trial)
    assert (total.mismatch_count, total.failure_count) == (0 if reuses_outputs else 2, 0)


def test_first_request_and_recompilation_are_warmup(trial):
    session = create_session(MODEL.replace("float[n] x", "float[n] x, float[n] z").replace("Exp(x)", "Add(x, z)"))
    warmup_counts = []
    for z_size in 3, 3, 1, 1, 3:  # z_size 1 violates the assumption that both dimensions named n are equal
        session.run(None, {"x": np.ones(3, np.float32), "z": np.ones(z_size, np.float32)})
        (total,) = statistics.read_statistics(trial)
        warmup_counts.append(total.warmup_count)
    assert warmup_counts == [1, 1, 2, 2, 2]
    assert total.seconds.keys() == total.warmup_seconds.keys() == {"onnxruntime", "opweld"}
    assert total.model.startswith("g(x, z), ")


def test_concurrent_requests_share_elapsed_time_and_engines_do_not_overlap():
    now, seconds = [0.0], {}
    scheduler = phases.PhaseScheduler(lambda: now[0])
    events = {name: threading.Event() for name in ("first", "second", "other")}

    def run_request(name, engine):
        with scheduler.time_request(engine) as timer:
            events[name].wait(timeout=60)
        seconds[name] = timer.seconds

    threads = {}
    for name, engine in ("first", "opweld"), ("second", "opweld"), ("other", "onnxruntime"):
        threads[name] = threading.Thread(target=run_request, args=(name, engine), daemon=True)
        threads[name].start()
        while sum(phase.request_count for phase in scheduler._phases) < len(threads):
            time.sleep(0.001)
    for name, timestamp in ("first", 4), ("second", 5), ("other", 12):
        now[0] = timestamp
        events[name].set()
        threads[name].join()
    assert seconds == {"first": 2, "second": 3, "other": 7}


def test_engines_take_turns_in_the_order_of_a_request():
    scheduler, order, threads = phases.PhaseScheduler(), [], []

    def run_request(engine):
        with scheduler.time_request(engine):
            order.append(engine)

    for engine in "abc":
        run_request(engine)
    with scheduler.time_request("a"):
        for engine in "cab":
            threads.append(threading.Thread(target=contextvars.Context().run, args=(run_request, engine), daemon=True))
            threads[-1].start()
            while len(scheduler._phases) <= len(threads):
                time.sleep(0.001)
    for thread in threads:
        thread.join()
    assert order == [*"abc", *"bca"]


def test_nested_request_does_not_deadlock():
    scheduler = phases.PhaseScheduler(iter(range(10)).__next__)
    with scheduler.time_request("onnxruntime") as outer, scheduler.time_request("opweld") as inner:
        pass
    assert (outer.seconds, inner.seconds) == (3, 1)


WRONG_PLUGIN = """
@rule(lambda op, x: op.Exp(x))
def drop_exp(op, x):
    return op.Abs(x)

@hookimpl
def opweld_passes():
    return [Pass("drop_exp", [drop_exp])]
"""
SAVING_PROGRAM = """
import ctypes, glob, os, numpy as np, onnxruntime
ctypes.CDLL(glob.glob(os.path.dirname(onnxruntime.__file__) + "/capi/libonnxruntime.so*")[0])
unused = onnxruntime.InferenceSession("unused.onnx")
session = onnxruntime.InferenceSession(open("model.onnx", "rb").read())
session.run(None, {"x": np.float32([1])})
value, binding = onnxruntime.OrtValue.ortvalue_from_numpy(np.float32([3, 2])), session.io_binding()
binding.bind_ortvalue_input("x", value)
binding.bind_ortvalue_output("y", value)
session.run_with_iobinding(binding)
session.run(None, {"x": np.float32([2])})
"""


@pytest.mark.no_rerun
def test_saved_request_reproduces_the_largest_difference(tmp_path, install_plugin, run_opweld, monkeypatch):
    install_plugin("wrong", WRONG_PLUGIN)
    directory = tmp_path / "site0"  # on the program's PYTHONPATH
    monkeypatch.chdir(directory)
    for name in "model.onnx", "unused.onnx":
        onnx.save(onnx.parser.parse_model(MODEL), name)
    report = run_try_command(directory, "--save-request", "a b.npz", sys.executable, "-c", SAVING_PROGRAM).stderr
    assert np.load("a b.npz")["x"].tolist() == [3, 2]
    assert "unused.onnx" not in report
    assert "ONNX Runtime's C API" in report
    arguments = shlex.split(report.splitlines()[-1])
    assert arguments[-2:] == ["--threads", "1"]
    status, output = run_opweld(*arguments[1:])
    assert (status, "17.1" in output) == (1, True)  # exp(3) - 3
