"""Measures one session's requests per second with 1, 8 and 32 calling threads, against ONNX Runtime.

python benchmarks/callers.py MODELS_DIR [WORKLOAD ...]
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import numpy as np
import onnxruntime
from workloads import GROUPS

import opweld

SETTLE_SECONDS = 0.15  # lets the other engine's threads stop spinning
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}


def create_session(library, path, threads):
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    return library.InferenceSession(str(path), options)


def measure_throughput(session, requests, callers, seconds):
    def send_requests(first):
        completed = 0
        while time.perf_counter() < start + seconds:
            session.run(None, requests[(first + completed) % len(requests)])
            completed += 1
        return completed

    time.sleep(SETTLE_SECONDS)
    start = time.perf_counter()
    with ThreadPoolExecutor(callers) as pool:
        return sum(pool.map(send_requests, range(callers))) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*", default=["embed-query", "ocr-cls", "resnet50"], metavar="workload")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_intermixed_args()

    print(f"{'workload':16}{'callers':>8}{'opweld':>10}{'onnxruntime':>13}{'ratio':>7}")
    for name in args.names:
        workload, rng = WORKLOADS[name], np.random.default_rng(0)
        path = args.models / f"{workload.model}.onnx"
        sessions = [create_session(library, path, args.threads) for library in (opweld, onnxruntime)]
        inputs = {item.name for item in sessions[0].get_inputs()}
        requests = [{k: x for k, x in workload.make_request(rng).items() if k in inputs} for _ in range(workload.count)]
        for callers in (1, 8, 32):
            rounds = [
                [measure_throughput(s, requests, callers, args.seconds) for s in sessions] for _ in range(args.rounds)
            ]
            opweld_rate, ort_rate = map(median, zip(*rounds, strict=True))
            print(f"{name:16}{callers:8}{opweld_rate:10.0f}{ort_rate:13.0f}{opweld_rate / ort_rate:7.2f}", flush=True)


if __name__ == "__main__":
    main()
