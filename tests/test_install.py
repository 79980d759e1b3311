"""Each installation method, in a new virtual environment, used from outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.install

ROOT = Path(__file__).parents[1]
PLUGINS = sorted(file.parent.name for file in ROOT.glob("plugins/*/pyproject.toml"))
ONEDNN_FUSION_PLUGINS = ["fc-enable", "matmul-transpose-reshape", "squeeze-reshape"]
MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"

# Checks the output against NumPy, and prints the plugins that were discovered and those that were used.
PROBE = """
import importlib.metadata, json, numpy as np, onnx.parser, opweld
model = onnx.parser.parse_model('''<ir_version: 9, opset_import: ["" : 17]>
    probe (float[2,3,4,5] a, float[2,3,5,6] b, float[18,7] w, float[7] c) => (float[] y) <int64[3] s = {0,0,-1}>
    { m = MatMul(a, b) t = Transpose<perm=[0,2,1,3]>(m) r = Reshape(t, s) p = MatMul(r, w) q = Add(p, c)
      f = Flatten(q) e = Softsign(f) y = Flatten<axis=0>(e) }''')
shapes = dict(a=(2, 3, 4, 5), b=(2, 3, 5, 6), w=(18, 7), c=(7,))
x = {name: np.random.default_rng(0).standard_normal(shape, np.float32) for name, shape in shapes.items()}
session = opweld.InferenceSession(model.SerializeToString())
q = ((x["a"] @ x["b"]).transpose(0, 2, 1, 3).reshape(2, 4, 18) @ x["w"] + x["c"]).reshape(1, -1)
np.testing.assert_allclose(session.run(None, x)[0], q / (1 + abs(q)), atol=1e-4)
report = session.explain()
print(json.dumps({
    "found": sorted(entry.name for entry in importlib.metadata.entry_points(group="opweld.plugins")),
    "used": [step.plugin for step in report.steps] + [item.plugin for item in report.passes if item.applied],
}))
"""

WITHOUT_TOOLS = """
import importlib.util, sys, numpy as np, opweld
assert not any(map(importlib.util.find_spec, ["typer", "rich", "huggingface_hub", "opweld_tools"]))
ids = np.array([[101, 7592, 2088, 102]])
feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
fused, plain = (opweld.InferenceSession(sys.argv[1], opweld.SessionOptions(pass_set=s)) for s in ("default", "none"))
np.testing.assert_allclose(fused.run(None, feeds)[0], plain.run(None, feeds)[0], atol=1e-4)
for use in "profile", "replace_onnxruntime", "verification", "InferenceSession('hf://a/b/c')":
    try:
        eval("opweld." + use)
    except opweld.OpweldError as error:
        assert "opweld-tools" in str(error)
    else:
        raise AssertionError(use)
"""


def run_command(*command, cwd=None, **variables):
    result = subprocess.run(command, cwd=cwd, env=os.environ | variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Environment:
    def __init__(self, directory):
        venv.create(directory, symlinks=True)
        self.directory = directory

    def run_pip(self, *arguments, **variables):
        run_command(sys.executable, "-m", "pip", "--python", self.directory / "bin/python", *arguments, **variables)

    def run_program(self, program, *arguments):
        return run_command(
            self.directory / "bin" / program, *arguments, cwd=self.directory, PATH=str(self.directory / "bin")
        )

    def run_probe(self):
        return json.loads(self.run_program("python", "-c", PROBE))


def copy_checkout(directory):
    for name in run_command("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split(
        "\0"
    ):
        if (ROOT / name).is_file():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, directory / name)
    return directory


@pytest.fixture
def checkout(tmp_path):
    return copy_checkout(tmp_path / "a checkout")


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


@pytest.fixture(scope="module")
def wheels():
    """The wheels that `scripts/wheels.py` has built, keyed by package directory name."""
    files = Path(os.environ["OPWELD_WHEELS"]).glob("*.whl")
    return {file.name.split("-")[0].removeprefix("opweld_").replace("_", "-"): file for file in files}


@pytest.mark.compiles
def test_install_from_checkout(checkout, environment):
    environment.run_pip("install", checkout)
    shutil.rmtree(checkout)
    assert environment.run_probe()["found"] == PLUGINS
    environment.run_program("opweld", "run", MINILM)


@pytest.mark.compiles
def test_install_from_git_url(checkout, environment):
    run_command("git", "init", cwd=checkout)
    run_command("git", "add", ".", cwd=checkout)
    run_command("git", "-c", "user.name=test", "-c", "user.email=test@localhost", "commit", "-m", "All", cwd=checkout)
    environment.run_pip("install", f"opweld @ git+{checkout.as_uri()}")
    environment.run_pip("uninstall", "--yes", "opweld-winograd")
    environment.run_pip("install", f"opweld-winograd @ git+{checkout.as_uri()}#subdirectory=plugins/winograd")
    shutil.rmtree(checkout)
    assert environment.run_probe()["found"] == PLUGINS


def test_wheels_have_portable_tags_license_and_pins(wheels):
    assert wheels.keys() == {"opweld", "core", "native", "tools", *PLUGINS}
    for wheel in wheels.values():
        assert re.search(r"-(any|manylinux_[\w.]+)\.whl$", wheel.name)
        with zipfile.ZipFile(wheel) as archive:
            assert any(name.endswith(".dist-info/licenses/LICENSE") for name in archive.namelist()), wheel
            (metadata,) = (archive.read(name).decode() for name in archive.namelist() if name.endswith("/METADATA"))
        assert all("==" in line for line in re.findall(r"Requires-Dist: opweld.*", metadata)), wheel


def test_wheels_install_without_compiler_and_plugins_uninstall(wheels, environment):
    restricted_path = {"PATH": str(environment.directory / "bin")}
    environment.run_pip(
        "install", "--only-binary=:all:", "--find-links", wheels["core"].parent, wheels["opweld"], **restricted_path
    )
    assert environment.run_probe()["found"] == PLUGINS
    environment.run_program("opweld", "run", MINILM)
    maps = environment.run_program("python", "-c", "import opweld_native; print(open('/proc/self/maps').read())")
    assert {Path(line.split()[-1]).parent.name for line in maps.splitlines() if "libgomp" in line} == {
        "opweld_native.libs"
    }
    for name in sorted(set(PLUGINS) - {"reference", "standard-ops"}):
        environment.run_pip("uninstall", "--yes", f"opweld-{name}")
        assert name not in environment.run_probe()["found"]


def test_fusion_plugin_needs_only_core_and_reference_kernels(wheels, environment):
    from huggingface_hub import hf_hub_download  # noqa: PLC0415 (the other tests run without it)

    bert = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    environment.run_pip("install", wheels["core"], wheels["native"], wheels["reference"])
    for name in ONEDNN_FUSION_PLUGINS:
        environment.run_pip("install", wheels[name])
        result = environment.run_probe()
        assert set(result["found"]) == set(result["used"]) == {"reference", name}
        environment.run_program("python", "-c", WITHOUT_TOOLS, bert)
        environment.run_pip("uninstall", "--yes", f"opweld-{name}")


def test_sdist_pins_member_packages(checkout, tmp_path):
    run_command(sys.executable, "-m", "hatchling", "build", "--target", "sdist", cwd=checkout)
    with tarfile.open(next(checkout.glob("dist/*.tar.gz"))) as archive:
        archive.extractall(tmp_path / "sdist", filter="data")
    metadata = run_command(
        sys.executable, "-m", "hatchling", "metadata", "--compact", cwd=next(tmp_path.glob("sdist/*"))
    )
    project = json.loads(metadata)
    expected = {f"opweld-{name}=={project['version']}" for name in ["core", "native", "tools", *PLUGINS]}
    assert set(project["dependencies"]) == expected
