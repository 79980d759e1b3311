"""Times the pass set `onednn` against the faster peer, and shows the speed-up due to each of its fusion plugins.

    python benchmarks/founding.py MODELS_DIR [WORKLOAD ...]

A plugin's figure is the time without it over the time with it. Exits with 1 if an output differs from ONNX Runtime's.
"""

import sys
from dataclasses import replace
from statistics import geometric_mean, median

import compare

from opweld_tools.cli import engines

FUSION_PLUGINS = ["fc-enable", "matmul-transpose-reshape", "squeeze-reshape"]
DEFAULT_WORKLOADS = ["embed-query", "bert-128", "classify", "gpt2-prefill", "mobilevit"]
MAX_REQUESTS = 20


def main():
    parser = compare.make_parser(__doc__)
    parser.set_defaults(names=DEFAULT_WORKLOADS, rounds=3, pass_set="onednn", without=FUSION_PLUGINS)
    args = parser.parse_intermixed_args()
    titles = ["x faster peer", *args.without]

    def print_row(name, time, ratios):
        cells = (f"{ratio:{len(title) + 2}.2f}" for title, ratio in zip(titles, ratios, strict=True))
        print(f"{name:16}{time:>8}", *cells, sep="", flush=True)

    print(f"{'workload':16}{'ms':>8}", *titles, sep="  ")
    rows, incorrect = [], []
    for name in args.names:
        workload = compare.WORKLOADS[name]
        results = compare.measure_workload(replace(workload, count=min(workload.count, MAX_REQUESTS)), args)
        opweld_result, ablations = results["opweld"], [results[f"without {plugin}"] for plugin in args.without]
        peer = min((results[key] for key in engines.PEERS if key in results), key=lambda item: median(item.rounds))
        rows.append([opweld_result.compute_speedup(other) for other in (peer, *ablations)])
        print_row(name, f"{median(opweld_result.rounds) * 1e3:.2f}", rows[-1])
        if not all(result.error <= workload.tolerance for result in (opweld_result, *ablations)):
            incorrect.append(name)
    print_row("geometric mean", "", map(geometric_mean, zip(*rows, strict=True)))
    print("wrong:", *incorrect or ["none"])
    sys.exit(bool(incorrect))


if __name__ == "__main__":
    main()
