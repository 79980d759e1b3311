"""Runs the 4-bit examples of docs/language-models.md with SmolLM2: `tox -e builder`."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.ecosystem, pytest.mark.hub]

PAGE = (Path(__file__).parents[1] / "docs" / "language-models.md").read_text(encoding="utf-8")


def extract_code_blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)


def test_documented_examples_generate_expected_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    subprocess.run([sys.executable, *shlex.split(extract_code_blocks("sh")[0])[1:]], check=True, capture_output=True)
    namespace = {}
    for example in extract_code_blocks("python")[1:]:  # test_chat_example.py runs the first
        exec(example, namespace)
        assert capsys.readouterr().out.startswith("The capital of France is Paris")
    steps = namespace["session"].explain().steps
    assert all(step.native for step in steps)
    assert {step.kernel for step in steps if step.op.endswith(("FC", "Attention"))} == {"block_fc", "cached_attention"}
