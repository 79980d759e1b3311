"""Times opweld against ONNX Runtime and OpenVINO on the same requests, and checks its outputs.

    python benchmarks/compare.py MODELS_DIR [reference | wide | further | unseen | padding | WORKLOAD ...]

Each engine runs in its own process, and rounds are interleaved so that drift in CPU speed affects all equally.
A ratio is the median over the rounds. Exits with 1 if an output differs from ONNX Runtime's.
"""

import argparse
import contextlib
import multiprocessing
import sys
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, geometric_mean, median

import chart
import numpy as np
from speedup import compute_median_speedup
from workloads import GROUPS

from opweld_tools.cli import engines

# Each engine's process imports this file again, and a peer's memory must not include these.
if multiprocessing.current_process().name == "MainProcess":
    import onnx

    import opweld

SETTLE_SECONDS = 0.15  # lets the previous engine's threads stop spinning
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}


@dataclass
class Result:
    engine: engines.Engine
    load: float
    first: float
    peak: int
    error: float = 0.0
    rounds: list[float] = field(default_factory=list)

    def compute_speedup(self, other):
        return compute_median_speedup(self.rounds, other.rounds)


def compute_max_error(outputs, reference):
    pairs = [pair for request in zip(outputs, reference, strict=True) for pair in zip(*request, strict=True)]
    if any((actual.shape, actual.dtype) != (expected.shape, expected.dtype) for actual, expected in pairs):
        return np.inf
    return np.max([abs(actual - expected).max() / max(abs(expected).max(), 1e-30) for actual, expected in pairs])


def list_configurations(workload, args):
    """Maps each label to a library name and its settings."""
    default = opweld.SessionOptions(args.threads, args.pass_set, skip_padding=workload.skip_padding)
    return {
        **{peer: (peer, args.threads) for peer in args.peers.split(",")},
        "opweld": ("opweld", default),
        **{f"without {name}": ("opweld", replace(default, disabled_passes=name.split(","))) for name in args.without},
        **{name: ("opweld", replace(default, precision=name)) for name in args.precision},
    }


def measure_workload(workload, args):
    path, rng = str(args.models / f"{workload.model}.onnx"), np.random.default_rng(args.seed)
    names = {item.name for item in onnx.load(path, load_external_data=False).graph.input}
    requests = [{k: x for k, x in workload.make_request(rng).items() if k in names} for _ in range(workload.count)]
    requests = [workload.finalize_request(path, feeds) for feeds in requests]
    results, reference = {}, None
    with contextlib.ExitStack() as stack:
        for label, (library, settings) in list_configurations(workload, args).items():
            engine = stack.enter_context(engines.start_engine(library))
            try:
                load = engine.call_method("load_model", library, path, settings, requests)
                first = fmean(engine.call_method("measure_latency", len(requests), 0))
            except opweld.OpweldError as error:
                if library != "openvino":
                    raise
                print(f"{workload.model} does not run on {' '.join(str(error).split())[:200]}", file=sys.stderr)
                continue
            results[label] = Result(engine, load, first, engine.call_method("get_peak_bytes"))
            outputs = list(map(workload.select_outputs, requests, engine.call_method("get_outputs"), strict=True))
            reference = reference or outputs
            results[label].error = compute_max_error(outputs, reference)
        for _ in range(args.rounds):
            for result in results.values():
                time.sleep(SETTLE_SECONDS)
                result.rounds.append(fmean(result.engine.call_method("measure_latency", len(requests), 0)))
    return results


def make_parser(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("names", nargs="*", default=["reference"], metavar="workload", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--peers", default=",".join(engines.PEERS), help="the first provides the reference outputs")
    parser.add_argument("--pass-set", default="default")
    parser.add_argument(
        "--without", nargs="+", default=[], metavar="PLUGIN", help="also time opweld without each; A,B disables both"
    )
    parser.add_argument("--precision", nargs="+", default=[], help="also time opweld at each")
    return parser


def main():
    parser = make_parser(__doc__)
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the speed-ups as SVG")
    args = parser.parse_intermixed_args()
    ratios, incorrect = defaultdict(dict), []
    titles = ("ms", "first ms", "load s", "peak MB", "error", "x peer", "x opweld")
    print(f"{'workload':18}{'engine':30}" + "".join(f"{title:>9}" for title in titles))
    for name in [name for argument in args.names for name in GROUPS.get(argument, [argument])]:
        results = measure_workload(WORKLOADS[name], args)
        opweld_result = results["opweld"]
        peer = min((results[key] for key in engines.PEERS if key in results), key=lambda item: median(item.rounds))
        for label, r in results.items():
            print(
                f"{name:18}{label:30}{median(r.rounds) * 1e3:9.2f}{r.first * 1e3:9.2f}{r.load:9.2f}"
                f"{r.peak / 2**20:9.0f}{r.error:9.0e}{r.compute_speedup(peer):9.2f}"
                f"{r.compute_speedup(opweld_result):9.2f}",
                flush=True,
            )
            if label not in engines.PEERS:
                ratios[label][name] = r.compute_speedup(peer)
        if not opweld_result.error <= WORKLOADS[name].tolerance:
            incorrect.append(name)
    series = {
        f"{label}: geometric mean {geometric_mean(each.values()):.2f}x, worst {min(each.values()):.2f}x": each
        for label, each in ratios.items()
    }
    print(*series, f"wrong: {', '.join(incorrect) or 'none'}", sep="\n")
    if args.chart:
        args.chart.write_text(chart.draw_chart(series), encoding="utf-8")
    sys.exit(bool(incorrect))


if __name__ == "__main__":
    main()
