"""The thread pool under many callers, resource limits, OpenMP settings and fork."""

import importlib.metadata
import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from resource_limits import SANITIZED, read_status_bytes, run_python
from small_models import build_model

import opweld
from opweld.session.resources import count_available_cores

MATMULS = """(float[m,256] a, float[m,256] b) => (float[] y)
    { g = Gemm<transB=1>(a, b) p = MatMul(g, a) y = Neg(p) }"""
X = np.random.default_rng(0).integers(-2, 3, (300, 256)).astype(np.float32)


def create_session(threads, pass_set="none"):
    return opweld.InferenceSession(build_model(MATMULS), opweld.SessionOptions(threads, pass_set))


def has_expected_output(session, rows=128):
    x = X[:rows]
    return np.array_equal(session.run(None, {"a": x, "b": x})[0], -np.einsum("ik,jk->ij", x, x).dot(x))


def count_threads():
    return len(os.listdir("/proc/self/task"))


def run_in_subprocess(function):
    return run_python("-c", f"import {Path(__file__).stem} as t; t.{function.__name__}()")


def run_under_openmp_settings():
    assert all(has_expected_output(create_session(5, pass_set)) for pass_set in ("none", "onednn", "default"))
    print(count_available_cores())


@pytest.mark.parametrize(
    "settings", ["OMP_THREAD_LIMIT=2", "OMP_DYNAMIC=true OMP_PROC_BIND=true", "OMP_MAX_ACTIVE_LEVELS=0"]
)
def test_openmp_settings_change_neither_outputs_nor_default_thread_count(settings, monkeypatch):
    for setting in settings.split():
        monkeypatch.setenv(*setting.split("="))
    assert int(run_in_subprocess(run_under_openmp_settings)) == count_available_cores()


@pytest.mark.parametrize("pass_set", ["none", "default"])
@pytest.mark.parametrize("is_sequential", [False, True])
def test_workers_do_not_multiply_with_callers(pass_set, is_sequential):
    session, callers, results = create_session(8, pass_set), 24, []
    before, barrier = count_threads(), threading.Barrier(callers + 1)
    semaphore = threading.Semaphore(1 if is_sequential else callers)

    def send_requests():
        with semaphore:
            results.extend(has_expected_output(session, 300) for _ in range(2))
        barrier.wait()
        barrier.wait()

    for _ in range(callers):
        threading.Thread(target=send_requests).start()
    barrier.wait()
    added_thread_count = count_threads() - before - callers
    barrier.wait()
    assert results == [True] * 2 * callers
    assert added_thread_count <= 2 * max(8, count_available_cores())


def run_without_address_space_for_stacks():
    create_session(1).run(None, {"a": X, "b": X})
    assert has_expected_output(create_session(1))
    resource.setrlimit(resource.RLIMIT_AS, (read_status_bytes("VmSize") + (200 << 20), -1))
    assert all(has_expected_output(create_session(256, pass_set)) for pass_set in ("none", "default"))


@pytest.mark.skipif(SANITIZED, reason="the sanitizer needs more address space")
def test_request_runs_when_threads_cannot_start():
    run_in_subprocess(run_without_address_space_for_stacks)


def fork_during_requests():
    session, done = create_session(2), threading.Event()

    def send_new_shapes():
        for rows in range(1 << 30):
            session.run(None, dict.fromkeys("ab", X[: 1 + rows % 300]))
            if done.is_set():
                return

    threading.Thread(target=send_new_shapes).start()
    try:
        for index in range(10):
            if not (child := os.fork()):
                signal.alarm(30)
                for rows in range(1 + index, 300, 60):
                    session.run(None, dict.fromkeys("ab", X[:rows]))
                os._exit(not has_expected_output(session))
            assert os.waitpid(child, 0)[1] == 0
    finally:
        done.set()


def test_fork_while_another_thread_runs_a_step():
    run_in_subprocess(fork_during_requests)


def run_callers_and_fork():
    assert "libiomp5" in Path("/proc/self/maps").read_text()
    for pass_set in ("onednn", "default"):
        session = create_session(2, pass_set)
        with ThreadPoolExecutor(3) as executor:
            assert all(executor.map(lambda _, session=session: has_expected_output(session, 300), range(60)))
        assert all(has_expected_output(session, 300) for _ in range(3))
        signal.alarm(120)
        if not (child_id := os.fork()):
            signal.alarm(60)
            os._exit(not has_expected_output(session, 300))
        assert os.waitpid(child_id, 0)[1] == 0


@pytest.mark.skipif(not [*importlib.metadata.distributions(name="intel-openmp")], reason="needs intel-openmp")
def test_callers_and_fork_with_intel_openmp(monkeypatch):
    (library,) = (file for file in importlib.metadata.files("intel-openmp") if file.name == "libiomp5.so")
    monkeypatch.setenv("LD_PRELOAD", str(library.locate()))
    run_in_subprocess(run_callers_and_fork)


def run_with_spinning_workers():
    """Pauses of every length reach a worker while it spins, while it falls asleep, and while it sleeps."""
    model = build_model("(float[m,256] a) => (float[] y) { y = Abs(a) }")  # no step of it runs on oneDNN's threads
    session, x = opweld.InferenceSession(model, opweld.SessionOptions(3)), np.tile(X, (8, 1))
    for pause_seconds in np.random.default_rng(0).choice([0, 0, 0.0005, 0.002, 0.004], 200):
        assert np.array_equal(session.run(None, {"a": x})[0], abs(x))
        time.sleep(pause_seconds)
    assert [path.read_text() for path in Path("/proc/self/task").glob("*/comm")].count("opweld-worker\n") == 2


def test_workers_spin_and_sleep_between_requests():
    run_in_subprocess(run_with_spinning_workers)
