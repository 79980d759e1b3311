"""Times the native kernels of unfused operators against ONNX Runtime's, through `session.run` on one-node models.

    python benchmarks/operators.py [--threads 2] [--disable KERNEL] [PATTERN ...]

Prints a Markdown table of microseconds: medians over rounds that alternate between the engines.
A speed-up is the median of the per-round ratios.
Outputs are checked against ONNX Runtime's.
"""

import argparse
import fnmatch
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import onnxruntime
from operator_cases import CASES, Case
from speedup import compute_median_speedup

import opweld
from opweld import testing
from opweld.testing.comparison import compare_outputs

OPSET = 20
MIN_RUNS = 5
MIN_SPEEDUP = 0.9


def iter_requests(case: Case) -> Iterator[testing.Case]:
    """Yields the case's small and large model. Dimensions stay symbolic, as in real exports."""
    for sizes in (case.small, case.large):
        dims = {name: int(size) for name, size in re.findall(r"(\w+)=(\d+)", sizes)}
        text = f"({case.inputs}) => ({case.outputs}) <{case.constants}> {{ {case.nodes} }}"
        yield testing.parse(text, opset=OPSET, values=case.values, sizes=[dims])


def measure_median_microseconds(run: Callable[..., Any], feeds: dict[str, Any], seconds: float) -> float:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < MIN_RUNS:
        run(None, feeds)
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def create_ort_session(model: bytes, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    return onnxruntime.InferenceSession(model, options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of cases, such as 'Reduce*'")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.02, help="per case, size, engine and round")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--disable", action="append", default=[], help="a kernel, pass or plugin")
    arguments = parser.parse_args()
    options = opweld.SessionOptions()
    options.intra_op_num_threads, options.disabled_passes = arguments.threads, arguments.disable

    print("| Case | Kernel | Small | ORT | Speedup | Large | ORT | Speedup |\n| --- | --- |" + " ---: |" * 6)
    speedups: list[list[float]] = []
    for case in CASES:
        if not any(fnmatch.fnmatchcase(case.name, pattern) for pattern in arguments.patterns):
            continue
        cells, ratios = [], []
        for request in iter_requests(case):
            model, (feeds,) = request.model.SerializeToString(), request.requests
            session = opweld.InferenceSession(model, options)
            expected = create_ort_session(model, arguments.threads).run(None, feeds)
            if case.checked and (error := compare_outputs(session.run(None, feeds), expected)).exceeds(None):
                raise SystemExit(f"{case.name} is wrong: {error}")
            rounds = []
            for _ in range(arguments.rounds):
                elapsed = measure_median_microseconds(session.run, feeds, arguments.seconds)
                time.sleep(
                    0.01
                )  # lets opweld's threads stop spinning; the ORT session is discarded to stop its threads
                rounds.append(
                    (
                        elapsed,
                        measure_median_microseconds(
                            create_ort_session(model, arguments.threads).run, feeds, arguments.seconds
                        ),
                    )
                )
            opweld_time, ort_time = map(statistics.median, zip(*rounds, strict=True))
            ratios.append(compute_median_speedup(*zip(*rounds, strict=True)))
            cells += [f"{opweld_time:.1f}", f"{ort_time:.1f}", f"{ratios[-1]:.2f}"]
        kernel = max((step.kernel for step in session.explain().steps), key=lambda name: name == "reference")
        print(f"| {case.name} | `{kernel}` | {' | '.join(cells)} |", flush=True)
        speedups.append(ratios)
    for size, column in zip(("small", "large"), zip(*speedups, strict=True), strict=False):
        mean, slower_count = (
            math.exp(statistics.fmean(map(math.log, column))),
            sum(ratio < MIN_SPEEDUP for ratio in column),
        )
        print(f"\n{size}: geometric mean {mean:.2f}x; {slower_count} of {len(column)} under {MIN_SPEEDUP}x")


if __name__ == "__main__":
    main()
