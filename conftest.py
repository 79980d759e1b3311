import gc
import importlib
import sys
import textwrap

import pytest

import opweld_native
from opweld.plugins import discovery
from opweld_tools.cli import main

pytest_plugins = ["rerun_selection"]

PRELUDE = """
import numpy as np
import opweld
from opweld import Pass, PassSet, hookimpl, kernel, rule
"""


def pytest_collection_finish():
    gc.freeze()  # otherwise every full collection traverses all test items and ONNX's test cases


def pytest_runtest_setup(item):
    if item.get_closest_marker("onednn") and not opweld_native.onednn_version():
        pytest.skip("this build has no oneDNN")


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """`install_plugin(name, source)` simulates `pip install` of a plugin. Later packages come first on `sys.path`."""
    modules = []

    def install_package(name, source, group=discovery.PLUGINS_GROUP, attribute=None, package=None):
        module = f"fake_{(package or name).replace('-', '_')}"
        directory = tmp_path / f"site{len(modules)}"
        info = directory / f"{module}-1.2.dist-info"
        info.mkdir(parents=True)
        (directory / f"{module}.py").write_text(PRELUDE + textwrap.dedent(source))
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {module}\nVersion: 1.2\n")
        target = f"{module}:{attribute}" if attribute else module
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {target}\n")
        modules.append(module)
        monkeypatch.syspath_prepend(directory)
        importlib.invalidate_caches()
        discovery.clear_entry_point_cache()
        return module

    yield install_package
    for module in modules:
        sys.modules.pop(module, None)
    discovery.clear_entry_point_cache()


@pytest.fixture
def run_opweld(capsys, monkeypatch):
    """`run_opweld(*arguments)` runs `opweld`, and returns its exit status and its stdout and stderr."""

    def run_command(*arguments):
        monkeypatch.setattr(sys, "argv", ["opweld", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        code = exit_info.value.code or 0
        output = "".join(capsys.readouterr())
        return (1, output + code) if isinstance(code, str) else (code, output)

    return run_command
