"""Measures the peak of each multiply-add sequence that this x86 CPU has, and the share that large FC layers reach.

    python peaks.py [--seconds 2]

Everything runs on one thread and in turns. Each rate is the best of its turns, since a virtual machine often shares its
core. Needs `cc`, to assemble the sequences.
"""

import argparse
import ctypes
import functools
import platform
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

import opweld
from opweld.testing import parse
from opweld_native import get_hardware_config

FC_SHAPES = [(128, 768, 768), (128, 3072, 768), (512, 768, 3072)]  # rows, k and columns
SUM_COUNT = 12  # independent accumulators, which hide the latencies
INSTRUCTION_COUNT = 15_000_000  # per call, which then takes about as long as a layer


class Sequence(NamedTuple):
    precision: str
    name: str
    products_per_lane: int
    code: str  # A and B are the operands, T and U are temporary, and S is the accumulator
    needs_vnni: bool = False

    @property
    def iteration_count(self) -> int:
        return INSTRUCTION_COUNT // (SUM_COUNT * len(self.code.split(";")))

    def count_products(self, lanes: int) -> int:
        return self.iteration_count * SUM_COUNT * lanes * self.products_per_lane


SEQUENCES = [
    Sequence("f32", "vfmadd231ps", 1, "vfmadd231ps %A, %B, %S"),
    Sequence("int16", "vpmaddwd, vpaddd", 2, "vpmaddwd %A, %B, %T; vpaddd %T, %S, %S"),
    Sequence(
        "int16",
        "2 x vpaddw, vpmaddwd, vpaddd",
        4,
        "vpaddw %A, %B, %T; vpaddw %B, %A, %U; vpmaddwd %T, %U, %T; vpaddd %T, %S, %S",
    ),
    Sequence("int16", "vpdpwssd", 2, "VEX vpdpwssd %A, %B, %S", needs_vnni=True),
    Sequence(
        "int8", "vpmaddubsw, vpmaddwd, vpaddd", 4, "vpmaddubsw %A, %B, %T; vpmaddwd %T, %B, %T; vpaddd %T, %S, %S"
    ),
    Sequence(
        "int8",
        "8 x (vpmaddubsw, vpaddw), vpmaddwd, vpaddd",
        32,
        8 * "vpmaddubsw %A, %B, %T; vpaddw %T, %U, %U; " + "vpmaddwd %U, %B, %T; vpxor %U, %U, %U; vpaddd %T, %S, %S",
    ),
    Sequence("int8", "vpdpbusd", 4, "VEX vpdpbusd %A, %B, %S", needs_vnni=True),
]


def assemble_loop(sequence: Sequence, lanes: int, path: Path) -> Callable[[], object]:
    """Returns a function that runs the sequence `iteration_count` times on each accumulator."""
    lines = [".globl run", "run: vzeroall", f"mov ${sequence.iteration_count}, %eax", ".p2align 6", "1:"]
    for index in range(SUM_COUNT):
        code = sequence.code.replace("VEX", "{vex}" if lanes == 8 else "")
        code = code.replace("vpxor", "vpxor" if lanes == 8 else "vpxord")
        for name, number in {"S": index, "A": 12, "B": 13, "T": 14, "U": 15}.items():
            code = code.replace(f"%{name}", f"%{'y' if lanes == 8 else 'z'}mm{number}")
        lines.append(code)
    lines += ["dec %eax", "jnz 1b", "vzeroupper", "ret", ""]
    command = ["cc", "-shared", "-Wa,--noexecstack", "-x", "assembler", "-", "-o", str(path)]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
    return ctypes.CDLL(path).run


def prepare_fc(precision: str, row_count: int, k: int, column_count: int) -> Callable[[], object]:
    case = parse(f"(float[{row_count}, {k}] x, float[{k}, {column_count}] W) => (float[] y) {{ y = MatMul(x, W) }}")
    session = opweld.InferenceSession(case.model.SerializeToString(), opweld.SessionOptions(1, precision=precision))
    return functools.partial(session.run, None, case.requests[0])


def measure_min_times[Key](functions: dict[Key, Callable[[], object]], seconds: float) -> dict[Key, float]:
    min_times, deadline = dict.fromkeys(functions, np.inf), time.perf_counter() + seconds
    while True:
        for key, function in functions.items():
            for _ in range(2):  # the second call finds its data in cache
                start = time.perf_counter()
                function()
                min_times[key] = min(min_times[key], time.perf_counter() - start)
        if time.perf_counter() > deadline:
            return min_times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=2, help="the duration of the measurement")
    args = parser.parse_args()
    config = get_hardware_config()
    if config.lanes < 8:
        parser.error(f"expected an x86 CPU with AVX2 or AVX-512; got {config.cpu_name} ({platform.machine()})")
    has_vnni = ("avx2_vnni" if config.lanes == 8 else "avx512_vnni") in config.extensions
    sequences = [sequence for sequence in SEQUENCES if has_vnni or not sequence.needs_vnni]
    with tempfile.TemporaryDirectory() as directory:
        loops = {
            sequence: assemble_loop(sequence, config.lanes, Path(directory, f"{index}.so"))
            for index, sequence in enumerate(sequences)
        }
    precisions = dict.fromkeys(sequence.precision for sequence in sequences)
    layers = {(precision, shape): prepare_fc(precision, *shape) for precision in precisions for shape in FC_SHAPES}
    times = measure_min_times(loops | layers, args.seconds)

    peaks = {sequence: sequence.count_products(config.lanes) / times[sequence] for sequence in sequences}
    print(f"{config.cpu_name}, {config.lanes * 32}-bit vectors, in billions of multiply-adds per second")
    for precision in precisions:
        own_peaks = {sequence.name: peak for sequence, peak in peaks.items() if sequence.precision == precision}
        for name, peak in own_peaks.items():
            print(f"{precision:7}{name:45}{peak / 1e9:7.1f}  {peak / peaks[SEQUENCES[0]]:.2f} times float32")
        for shape in FC_SHAPES:
            rate, name = np.prod(shape) / times[precision, shape], "FC [{0}, {1}] @ [{1}, {2}]".format(*shape)
            print(f"{precision:7}{name:45}{rate / 1e9:7.1f}  {rate / max(own_peaks.values()):.0%} of the highest peak")


if __name__ == "__main__":
    main()
