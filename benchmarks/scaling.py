"""Simulates each workload's speed-up over one thread, for more threads than this machine has cores.

python benchmarks/scaling.py MODELS_DIR [WORKLOAD ...] --threads 16 --json scaling.json

Each parallel loop runs its partitions in turn on one thread. The times of its tasks are replayed on one clock per
thread, and the loop costs the latest clock plus 2 microseconds. Serial code counts in full. Time in which the
thread is preempted counts neither there nor for one thread. Memory bandwidth and traffic between caches are ignored, so
a simulated speed-up is an upper bound. `--real` also measures the real one, which needs an idle machine.
"""

import argparse
import contextlib
import json
from collections import Counter
from pathlib import Path

import numpy as np
from workloads import GROUPS

import opweld
from opweld_native import _native

WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}
DEFAULT_NAMES = "rerank bert-128 ocr-rec mobilevit ocr-det resnet50 ocr-cls embed-query q4-decode".split()
MAX_REQUEST_COUNT = 4


@contextlib.contextmanager
def simulate_threads():
    _native.set_simulation_enabled(True)
    try:
        yield
    finally:
        _native.set_simulation_enabled(False)


def make_requests(workload, path, session):
    rng, input_names = np.random.default_rng(0), [item.name for item in session.get_inputs()]
    requests = [workload.make_request(rng) for _ in range(min(workload.count, MAX_REQUEST_COUNT))]
    requests = [workload.finalize_request(str(path), feeds) for feeds in requests]
    return [{name: feeds[name] for name in input_names} for feeds in requests]


def time_steps(session, feeds, context):
    """Returns the seconds of each step, and last those that the request spends outside its steps."""
    program, inputs = session._select_program(feeds)
    with context():
        start = _native.read_clock()
        _, seconds = program.run_timed(inputs)
        return [*seconds, _native.read_clock() - start - sum(seconds)]


def measure_workload(workload, path, configurations, round_count):
    """Returns, for each (thread count, context), the seconds by operator. Each step counts with its fastest round."""
    sessions = [opweld.InferenceSession(path, opweld.SessionOptions(count)) for count, _ in configurations]
    totals = [Counter() for _ in configurations]
    for feeds in make_requests(workload, path, sessions[0]):
        operators = [*(step.op.split()[0] for step in sessions[0]._select_program(feeds)[0].steps), "(outside steps)"]
        rounds = [
            [
                time_steps(session, feeds, context)
                for session, (_, context) in zip(sessions, configurations, strict=True)
            ]
            for _ in range(round_count)
        ]
        for total, step_seconds in zip(totals, np.min(rounds, axis=0), strict=True):
            for operator, seconds in zip(operators, step_seconds, strict=True):
                total[operator] += seconds
    return totals


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*", default=DEFAULT_NAMES, metavar="workload")
    parser.add_argument("--threads", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path, help="write the simulated speed-ups to this file")
    parser.add_argument("--real", action="store_true", help="also run on real threads; needs that many cores")
    parser.add_argument("--profile", action="store_true", help="print each operator's share and simulated speed-up")
    args = parser.parse_intermixed_args()

    configurations = [(1, simulate_threads), (args.threads, simulate_threads)]
    configurations += [(args.threads, contextlib.nullcontext)] * args.real
    speedups = {}
    for name in args.names:
        path = args.models / f"{WORKLOADS[name].model}.onnx"
        serial, simulated, *real = measure_workload(WORKLOADS[name], path, configurations, args.rounds)
        speedups[name] = round(serial.total() / simulated.total(), 2)
        real_text = "".join(f", real {serial.total() / seconds.total():.2f}x" for seconds in real)
        print(f"{name}: simulated {speedups[name]:.2f}x on {args.threads} threads{real_text}", flush=True)
        for operator, seconds in simulated.most_common(8 * args.profile):
            print(f"  {operator:24}{seconds / simulated.total():5.0%} of the time{serial[operator] / seconds:7.1f}x")
    if args.json:
        args.json.write_text(json.dumps(speedups, indent=2) + "\n")


if __name__ == "__main__":
    main()
