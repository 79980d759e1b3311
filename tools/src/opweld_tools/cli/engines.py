"""The engines that `opweld bench` times, each in its own process, so that peak memory is measured separately."""

import contextlib
import importlib
import multiprocessing
import signal
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

PEERS = ("onnxruntime", "openvino")

Run = Callable[[dict[str, Any]], Any]


def _load_opweld(library: Any, path: str, options: Any) -> Run:
    session = library.InferenceSession(path, options)
    return lambda feeds: session.run(None, feeds)


def _load_onnxruntime(library: Any, path: str, thread_count: int) -> Run:
    options = library.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = library.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda feeds: session.run(None, feeds)


def _load_openvino(library: Any, path: str, thread_count: int) -> Run:
    config = {"INFERENCE_NUM_THREADS": thread_count, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    infer_request = library.Core().compile_model(path, "CPU", config).create_infer_request()
    return lambda feeds: list(infer_request.infer(feeds, share_inputs=True).to_tuple())


_LOADERS: dict[str, Callable[[Any, str, Any], Run]] = {
    "opweld": _load_opweld,
    "onnxruntime": _load_onnxruntime,
    "openvino": _load_openvino,
}


class Engine:
    """The parent's handle to an engine's process."""

    def __init__(self, name: str, pipe: Connection) -> None:
        self.name, self._pipe = name, pipe

    def call_method(self, *call: Any) -> Any:
        """Call a method of the process's `_Worker`."""
        from opweld import OpweldError, RunError

        try:
            self._pipe.send(call)
            error_message, response = self._pipe.recv()
        except EOFError, ConnectionError:
            raise OpweldError(f"the process that ran {self.name} ended; it may have run out of memory") from None
        if error_message:
            error_class = OpweldError if call[0] == "load_model" else RunError
            raise error_class(error_message if self.name == "opweld" else f"{self.name}: {error_message}")
        return response


@contextlib.contextmanager
def start_engine(name: str) -> Iterator[Engine]:
    context = multiprocessing.get_context("spawn")
    parent_pipe, child_pipe = context.Pipe()
    process = context.Process(target=_handle_calls, args=(child_pipe,), daemon=True)
    # Ctrl-C reaches the whole process group. The child inherits SIG_IGN, and the parent kills it.
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        process.start()
    finally:
        signal.signal(signal.SIGINT, handler)
    try:
        child_pipe.close()
        yield Engine(name, parent_pipe)
    finally:
        process.kill()
        process.join()
        parent_pipe.close()


class _Worker:
    def load_model(self, name: str, path: str, settings: Any, requests: list[dict[str, Any]]) -> float:
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # disables OpenVINO's telemetry
        library = importlib.import_module(name)
        start = time.perf_counter()
        self._run, self._requests = _LOADERS[name](library, path, settings), requests
        return time.perf_counter() - start

    def measure_latency(self, runs: int, seconds: float) -> list[float]:
        """Cycles through the requests for at least `runs` runs and `seconds` seconds, and returns each latency."""
        times: list[float] = []
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or len(times) < runs:
            self._run(self._requests[len(times) % len(self._requests)])
            times.append(time.perf_counter() - start)
        return times

    def get_peak_bytes(self) -> int:
        # getrusage would count the parent's memory from when it started this process.
        return int(Path("/proc/self/status").read_bytes().split(b"VmHWM:")[1].split()[0]) * 1024

    def get_outputs(self) -> Any:
        return [self._run(feeds) for feeds in self._requests]


def _handle_calls(pipe: Connection) -> None:
    worker = _Worker()
    with contextlib.suppress(EOFError, ConnectionError):  # the parent has exited
        while True:
            method, *arguments = pipe.recv()
            try:
                response = "", getattr(worker, method)(*arguments)
            except Exception as error:  # the peers' errors have no common base class
                response = str(error).strip() or repr(error), None
            pipe.send(response)
