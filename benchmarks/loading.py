"""Times how the graphs of load_shapes.py load, at a usual size and at ten times that, beside ONNX Runtime.

    python benchmarks/loading.py [--count 200] [PATTERN ...]

Prints a Markdown table of CPU seconds. A growth of about 10 is linear.
"""

import argparse
import fnmatch
import time
from typing import Any

import onnxruntime
from load_shapes import SHAPES, build_model

import opweld

SIZE_FACTOR = 10


def measure_load_seconds(library: Any, model: bytes) -> float:
    options = library.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    start = time.process_time()
    session = library.InferenceSession(model, options)
    seconds = time.process_time() - start
    del session
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", default=["*"], help="names of shapes, such as 'wide*'")
    parser.add_argument("--count", type=int, default=200, help="the usual number of branches or blocks")
    arguments = parser.parse_args()
    counts = arguments.count, arguments.count * SIZE_FACTOR
    print(f"| Shape | {counts[0]} | ORT | {counts[1]} | ORT | Growth |\n| --- |" + " ---: |" * 5)
    for name in SHAPES:
        if any(fnmatch.fnmatchcase(name, pattern) for pattern in arguments.patterns):
            models = [build_model(name, count) for count in (3, *counts)]  # the first load imports the plugins
            seconds = [measure_load_seconds(library, model) for model in models for library in (opweld, onnxruntime)][
                2:
            ]
            cells = " | ".join(f"{item:.3f}" for item in seconds)
            print(f"| {name} | {cells} | {seconds[2] / seconds[0]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
