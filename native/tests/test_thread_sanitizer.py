"""The thread pool and the batcher under ThreadSanitizer. Run by `tox -e tsan`."""

import os
import subprocess
from pathlib import Path

import pytest

SOURCE_DIRECTORY = Path(__file__).parents[1] / "cpp"
STRESS_SOURCE = Path(__file__).parent / "cpp/concurrency_stress.cpp"
FLAGS = """-std=c++17 -O1 -g1 -fsanitize=thread -DOPWELD_ISA=baseline -DOPWELD_ONLY_ISA=baseline
    -ffunction-sections -Wl,--gc-sections""".split()


@pytest.mark.thread_sanitizer
def test_concurrent_callers_have_no_data_race(tmp_path):
    sources = [STRESS_SOURCE, *SOURCE_DIRECTORY.glob("runtime/*.cpp")]
    sources += [SOURCE_DIRECTORY / f"ukernels/{name}.cpp" for name in ("interleave", "transpose")]
    compiler, executable = os.environ.get("CXX", "c++"), tmp_path / "stress"
    subprocess.run([compiler, *FLAGS, f"-I{SOURCE_DIRECTORY}", *sources, "-lgomp", "-o", executable], check=True)
    result = subprocess.run([executable], capture_output=True, text=True, check=False, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    for caller_count, _, merged_request_count in (map(int, line.split()) for line in result.stdout.splitlines()):
        assert (merged_request_count > 0) == (caller_count > 4)
