"""The packages that `opweld new-plugin` generates, installed with pip and used from outside the checkout."""

import importlib.metadata
import json
import site
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement

pytestmark = pytest.mark.install

TEMPLATES = {
    "soft-cap": ([], "SoftCapSoftCap"),
    "jit": (["--numba"], "JitUnitRows"),
    "unit_rows": (["--native"], "UnitRowsUnitRows"),
    "groups": (["--onednn"], "GroupsShuffle"),
}


def run_command(*command, cwd):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def python(tmp_path_factory):
    """A virtual environment that inherits the opweld under test, to avoid rebuilding it.

    Each test gets its own, because two templates match the same pattern.
    """
    directory = tmp_path_factory.mktemp("environment")
    venv.create(directory, symlinks=True)
    lines = [f"import site; site.addsitedir({path!r})\n" for path in site.getsitepackages()]
    (next(directory.glob("lib/*/site-packages")) / "outer.pth").write_text("".join(lines))
    return directory / "bin/python"


@pytest.mark.parametrize("name", TEMPLATES)
def test_template_installs_passes_tests_and_fuses_model(name, python, tmp_path):
    flags, op = TEMPLATES[name]
    package = tmp_path / name
    run_command(python, "-m", "opweld", "new-plugin", name, *flags, cwd=tmp_path)
    run_command(sys.executable, "-m", "pip", "--python", python, "install", package, cwd=tmp_path)

    assert "3 passed" in run_command(python, "-m", "pytest", cwd=package)
    listed = json.loads(run_command(python, "-m", "opweld", "plugins", "--json", cwd=tmp_path))["plugins"]
    assert [item["state"] for item in listed if item["name"] == name] == ["on"]
    run_command(python, package / "make_example.py", cwd=tmp_path)
    (step,) = json.loads(run_command(python, "-m", "opweld", "explain", "example.onnx", "--json", cwd=tmp_path))[
        "steps"
    ]
    assert (step["op"], step["plugin"], step["native"]) == (op, name, True)
    run_command(python, "-m", "opweld", "verify", "example.onnx", cwd=tmp_path)
    assert list(Path(python).parents[1].glob(f"lib/*/site-packages/opweld_{name.replace('-', '_')}/py.typed"))


@pytest.mark.parametrize("name", TEMPLATES)
def test_template_bounds_opweld_version(name, run_opweld, tmp_path):
    assert run_opweld("new-plugin", tmp_path / name, *TEMPLATES[name][0])[0] == 0
    dependencies = tomllib.loads((tmp_path / name / "pyproject.toml").read_text())["project"]["dependencies"]
    core, native = map(Requirement, dependencies)
    assert native.extras == ({"numba"} if name == "jit" else set())
    for requirement in (core, native):
        assert importlib.metadata.version(requirement.name) in requirement.specifier
        assert not any(requirement.specifier.filter(["0.1.0", "99.0"]))


def test_conflicting_template_flags_are_rejected(run_opweld, tmp_path):
    status, output = run_opweld("new-plugin", tmp_path / "both", "--numba", "--native")
    assert status == 1 and "--numba cannot be combined with --native" in output
    assert not any(tmp_path.iterdir())
