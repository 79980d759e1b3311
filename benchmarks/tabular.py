"""Run the models of tabular_models.py on opweld and on ONNX Runtime: check the outputs, and compare the times.

    python benchmarks/tabular.py DIRECTORY [WORD ...] [--rows 1 1000] [--threads 2]      # WORDs pick models by name

An output must agree with the library's own prediction in every row in which ONNX Runtime's does. One that the library
has no prediction for must agree with ONNX Runtime's. Exits 1 if one does not. `--rows` alone skips the timing.
Times are medians over sessions that alternate between the engines, and a ratio is the median of the paired ratios.
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from speedup import compute_median_speedup

import opweld

TOLERANCE = 1e-4  # of the largest magnitude
MIN_REQUESTS = 4
ROUNDS, SESSIONS = 2, 7  # rounds per session, and sessions per engine


def open_session(library, path, threads):
    options = library.SessionOptions()
    options.intra_op_num_threads = threads
    return library.InferenceSession(str(path), options)


def to_rows(output):
    array = np.array([list(row.values()) for row in output]) if isinstance(output, list) else np.asarray(output)
    return array.reshape(len(array), -1)


def compare_rows(actual, expected, tolerance=TOLERANCE):
    actual, expected = to_rows(actual), to_rows(expected)
    if actual.shape != expected.shape:
        return np.zeros(len(expected), bool)
    if actual.dtype.kind != "f":
        return (actual.astype(str) == expected.astype(str)).all(1)
    return np.isclose(actual, expected, 0, tolerance * np.nanmax(np.abs(expected)), equal_nan=True).all(1)


def get_signature(output):
    return [list(row) for row in output] if isinstance(output, list) else (output.dtype, output.shape)


def find_mismatch(outputs, ort_outputs, predictions):
    for index, (actual, peer) in enumerate(zip(outputs, ort_outputs, strict=True)):
        if get_signature(actual) != get_signature(peer):
            return f"output {index} differs from ONNX Runtime's in type or shape"
        expected = predictions[index] if index < len(predictions) else peer
        is_correct, is_ort_correct = compare_rows(actual, expected, 2 * TOLERANCE), compare_rows(peer, expected)
        if wrong := np.count_nonzero(~is_correct & (is_ort_correct | ~compare_rows(actual, peer))):
            return f"output {index} is wrong in {wrong} rows"
    return ""


def measure_latency(library, path, threads, requests, budget):
    """Returns the seconds per request of the fastest round. Discarding the session stops its spinning threads."""
    session, times = open_session(library, path, threads), []
    for _ in range(ROUNDS + 1):
        start, count = time.perf_counter(), 0
        while not count or time.perf_counter() - start < budget:
            for feeds in requests[count % len(requests) :][:20]:
                session.run(None, feeds)
                count += 1
        times.append((time.perf_counter() - start) / count)
    return min(times[1:])


def sample_requests(feeds, rows):
    """Shuffles the rows of each request, so that the branch predictor cannot learn them."""
    size, rng = len(next(iter(feeds.values()))), np.random.default_rng(0)
    count = max(size // rows, MIN_REQUESTS if rows <= size else 1)
    order = np.concatenate([rng.permutation(size) for _ in range(-(-count * rows // size))])
    batches = order[: count * rows].reshape(count, rows)
    return [{name: array[indices] for name, array in feeds.items()} for indices in batches]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("words", nargs="*", default=[""])
    parser.add_argument("--rows", nargs="*", type=int, default=[1, 1000])
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=0.01, help="of each round")
    args = parser.parse_args()
    onnxruntime.set_default_logger_severity(4)
    paths = [path for path in sorted(args.directory.glob("*.onnx")) if any(word in path.stem for word in args.words)]
    wrong, slower = [], []
    print(f"{'model':40}" + "".join(f"{f'{rows} rows: peer us':>22}{'opweld':>9}{'ratio':>7}" for rows in args.rows))
    for path in paths:
        saved = dict(np.load(path.with_suffix(".npz")))
        saved = {name: array.astype(object) if array.dtype.kind == "U" else array for name, array in saved.items()}
        feeds = {name.removeprefix("input "): array for name, array in saved.items() if name.startswith("input ")}
        predictions = [saved[name] for name in ("prediction", "probabilities") if name in saved]
        try:
            ort_outputs = open_session(onnxruntime, path, 1).run(None, feeds)
        except Exception as error:
            print(f"{path.stem:40}ONNX Runtime fails: {str(error)[-80:]}")
            continue
        try:
            mismatch = find_mismatch(
                open_session(opweld, path, args.threads).run(None, feeds), ort_outputs, predictions
            )
        except opweld.OpweldError as error:
            mismatch = str(error)
        line = f"{path.stem:40}{mismatch}"
        wrong += [path.stem] if mismatch else []
        for rows in [] if mismatch else args.rows:
            settings = path, args.threads, sample_requests(feeds, rows), args.seconds
            latencies = [
                [measure_latency(library, *settings) for library in (opweld, onnxruntime)] for _ in range(SESSIONS)
            ]
            (opweld_time, ort_time) = np.median(latencies, 0)
            ratio = compute_median_speedup(*zip(*latencies, strict=True))
            line += f"{ort_time * 1e6:22.1f}{opweld_time * 1e6:9.1f}{ratio:7.2f}"
            slower += [f"{path.stem} at {rows}"] if ratio < 1 else []
        print(line, flush=True)
    print(f"{len(paths)} models; wrong: {', '.join(wrong) or 'none'}; slower: {', '.join(slower) or 'none'}")
    sys.exit(1 if wrong else 0)


if __name__ == "__main__":
    main()
