"""Times one request on opweld and its peers. Rounds are interleaved, so that speed drift affects all engines."""

import contextlib
import importlib.util
import math
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opweld import OptionError, SessionOptions
from opweld.tooling import ModelSource, compare_outputs, format_unknown_name, get_thread_count
from opweld_tools.cli import engines

ROUND_COUNT = 4
SETTLE_SECONDS = 0.1  # lets the previous engine's threads stop spinning
PERCENTILES = (50, 90, 99)


def check_peers(peers: Sequence[str]) -> None:
    for name in peers:
        if name not in engines.PEERS:
            raise OptionError(format_unknown_name("engine", name, engines.PEERS))
        if importlib.util.find_spec(name) is None:
            raise OptionError(f"{name} is not installed; run `pip install {name}`")


def run_benchmark(
    model: str,
    feeds: dict[str, Any],
    options: SessionOptions,
    peers: Sequence[str],
    runs: int | None,
    seconds: float,
    set_label: Callable[[str], None],
) -> dict[str, dict[str, Any]]:
    """Returns each engine's metrics, over `runs` runs, or over about `seconds` if `runs` is None."""
    path = str(ModelSource(model).path)  # downloads an hf:// model, which is excluded from the load time
    settings = {"opweld": options} | dict.fromkeys(peers, get_thread_count(options))
    results: dict[str, dict[str, Any]] = {}
    times: dict[str, list[float]] = {name: [] for name in settings}
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(engines.start_engine(name)) for name in settings}
        for name, engine in processes.items():
            set_label(f"Loading with {name}")
            load_seconds = engine.call_method(
                "load_model", name, model if name == "opweld" else path, settings[name], [feeds]
            )
            results[name] = {
                "load_ms": load_seconds * 1e3,
                "first_run_ms": engine.call_method("measure_latency", 1, 0)[0] * 1e3,
            }
        for round_index in range(ROUND_COUNT):
            budget = (1, seconds / ROUND_COUNT) if runs is None else (len(range(round_index, runs, ROUND_COUNT)), 0)
            for name, engine in processes.items():
                set_label(f"Timing {name}, round {round_index + 1} of {ROUND_COUNT}")
                time.sleep(SETTLE_SECONDS if peers else 0)
                times[name] += engine.call_method("measure_latency", *budget)
        for name, engine in processes.items():
            results[name] |= _compute_statistics(times[name]) | {
                "peak_mb": engine.call_method("get_peak_bytes") / 2**20
            }
        opweld_outputs = processes["opweld"].call_method("get_outputs") if peers else None
        for name in peers:
            error = compare_outputs(opweld_outputs, processes[name].call_method("get_outputs")).max_error
            results[name]["speedup"] = results[name]["p50_ms"] / results["opweld"]["p50_ms"]
            results[name]["max_difference"] = error if math.isfinite(error) else None
    return results


def _compute_statistics(times: list[float]) -> dict[str, float]:
    percentiles = {f"p{rank}_ms": float(np.percentile(times, rank)) * 1e3 for rank in PERCENTILES}
    return {"runs": len(times), **percentiles, "runs_per_second": len(times) / sum(times)}
